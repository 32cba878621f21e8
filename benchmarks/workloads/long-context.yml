# A Llama on sequences of 7,168 random tokens.
model:
  name: long-context
  vocab_size: 8192
  layers: 2
  width: 448
  mlp_width: 1216
  heads: 7
  kv_heads: 1
  head_dim: 64
train: {steps: 6, batch_size: 1, seq_len: 7168}
data: {path: synthetic}
