# Qwen3-MoE at a size that trains on a laptop.
model:
  name: qwen3-moe-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  kv_heads: 2
  qk_norm: true
  init_std: 0.07
  rope: {theta: 1000000}
  moe:
    experts: 16
    top_k: 4
    width: 64
    shared_experts: 0
    dense_layers: 0
    scoring: softmax
    balance_weight: 5.0e-2
