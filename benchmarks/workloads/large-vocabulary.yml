# A Llama with Llama 3's vocabulary, on random tokens.
model:
  name: large-vocabulary
  vocab_size: 128256
  layers: 4
  width: 384
  mlp_width: 1024
  heads: 6
  kv_heads: 2
  head_dim: 64
train: {steps: 6, batch_size: 4, seq_len: 768}
data: {path: synthetic}
