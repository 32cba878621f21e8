# Llama 3.1 at its published size of 70B parameters.
model:
  name: llama3.1-70b
  vocab_size: 128256
  layers: 80
  width: 8192
  mlp_width: 28672
  heads: 64
  kv_heads: 8
  max_length: 131072
  norm_eps: 1.0e-5
  rope:
    theta: 500000
    llama3: {factor: 8, original_length: 8192}
