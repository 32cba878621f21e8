# Qwen3-MoE at its published size of 30B parameters, of which a token uses 3B.
model:
  name: qwen3-30b-a3b
  vocab_size: 151936
  layers: 48
  width: 2048
  mlp_width: 6144
  heads: 32
  kv_heads: 4
  head_dim: 128
  qk_norm: true
  max_length: 40960
  rope: {theta: 1000000}
  moe:
    experts: 128
    top_k: 8
    width: 768
    shared_experts: 0
    dense_layers: 0
    scoring: softmax
    balance_weight: 1.0e-3
