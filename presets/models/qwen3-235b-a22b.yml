# Qwen3-MoE at its published size of 235B parameters, of which a token uses 22B.
model:
  name: qwen3-235b-a22b
  vocab_size: 151936
  layers: 94
  width: 4096
  mlp_width: 12288
  heads: 64
  kv_heads: 4
  head_dim: 128
  qk_norm: true
  max_length: 40960
  rope: {theta: 1000000}
  moe:
    experts: 128
    top_k: 8
    width: 1536
    shared_experts: 0
    dense_layers: 0
    scoring: softmax
    balance_weight: 1.0e-3
