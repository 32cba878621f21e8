# Qwen3 at its published size of 8B parameters.
model:
  name: qwen3-8b
  vocab_size: 151936
  layers: 36
  width: 4096
  mlp_width: 12288
  heads: 32
  kv_heads: 8
  head_dim: 128
  qk_norm: true
  max_length: 40960
  rope: {theta: 1000000}
