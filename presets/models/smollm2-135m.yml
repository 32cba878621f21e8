# SmolLM2 at its published size of 135M parameters.
model:
  name: smollm2-135m
  vocab_size: 49152
  layers: 30
  width: 576
  mlp_width: 1536
  heads: 9
  kv_heads: 3
  max_length: 8192
  norm_eps: 1.0e-5
  init_std: 0.041666666666666664
  tie_embeddings: true
  rope: {theta: 100000}
