# Mixtral at a size that trains on a laptop.
model:
  name: mixtral-tiny
  layers: 4
  width: 128
  heads: 4
  kv_heads: 2
  norm_eps: 1.0e-5
  init_std: 0.07
  rope: {theta: 1000000}
  moe:
    experts: 8
    top_k: 2
    width: 128
    shared_experts: 0
    dense_layers: 0
    scoring: softmax
    balance_weight: 5.0e-2
