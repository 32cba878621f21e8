# Llama 3, with the stretched RoPE of 3.1, at a size that trains on a laptop.
model:
  name: llama3-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  kv_heads: 2
  norm_eps: 1.0e-5
  rope:
    theta: 500000
    llama3: {factor: 8, original_length: 64}
