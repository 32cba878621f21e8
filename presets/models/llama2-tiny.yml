# Llama 2, with a key for every head, at a size that trains on a laptop.
model:
  name: llama2-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  norm_eps: 1.0e-5
