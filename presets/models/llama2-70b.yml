# Llama 2 at its published size of 70B parameters.
model:
  name: llama2-70b
  vocab_size: 32000
  layers: 80
  width: 8192
  mlp_width: 28672
  heads: 64
  kv_heads: 8
  max_length: 4096
  norm_eps: 1.0e-5
