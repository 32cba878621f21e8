# Mixtral at its published size of 47B parameters, of which a token uses 13B.
model:
  name: mixtral-8x7b
  vocab_size: 32000
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  max_length: 32768
  norm_eps: 1.0e-5
  rope: {theta: 1000000}
  moe:
    experts: 8
    top_k: 2
    width: 14336
    shared_experts: 0
    dense_layers: 0
    scoring: softmax
    balance_weight: 1.0e-3
