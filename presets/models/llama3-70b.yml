# Llama 3 at its published size of 70B parameters.
model:
  name: llama3-70b
  vocab_size: 128256
  layers: 80
  width: 8192
  mlp_width: 28672
  heads: 64
  kv_heads: 8
  max_length: 8192
  norm_eps: 1.0e-5
  rope: {theta: 500000}
