# A Llama-style decoder that trains on a laptop.
model:
  name: llama-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  kv_heads: 2
