# Qwen3, with norms on queries and keys, at a size that trains on a laptop.
model:
  name: qwen3-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  kv_heads: 2
  qk_norm: true
  rope: {theta: 1000000}
