# A Llama on sequences of 8,192 random tokens.
model:
  name: long-context
  vocab_size: 8192
  layers: 3
  width: 384
  mlp_width: 1024
  heads: 6
  kv_heads: 2
  head_dim: 64
train: {steps: 6, batch_size: 1, seq_len: 8192}
data: {path: synthetic}
