# SmolLM2, with its tied embedding, at a size that trains on a laptop.
model:
  name: smollm2-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  kv_heads: 2
  norm_eps: 1.0e-5
  tie_embeddings: true
  rope: {theta: 100000}
