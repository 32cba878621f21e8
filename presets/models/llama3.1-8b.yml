# Llama 3.1 at its published size of 8B parameters.
model:
  name: llama3.1-8b
  vocab_size: 128256
  layers: 32
  width: 4096
  mlp_width: 14336
  heads: 32
  kv_heads: 8
  max_length: 131072
  norm_eps: 1.0e-5
  rope:
    theta: 500000
    llama3: {factor: 8, original_length: 8192}
