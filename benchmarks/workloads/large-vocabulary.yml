# A Llama with Llama 3's vocabulary, on random tokens.
model:
  name: large-vocabulary
  vocab_size: 128256
  layers: 4
  width: 448
  mlp_width: 1216
  heads: 7
  kv_heads: 1
  head_dim: 64
train: {steps: 6, batch_size: 3, seq_len: 896}
data: {path: synthetic}
