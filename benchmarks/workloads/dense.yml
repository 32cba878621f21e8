# The dense reference workload: a 52M-parameter Llama on random tokens.
model:
  name: dense
  vocab_size: 32000
  layers: 6
  width: 512
  mlp_width: 1536
  heads: 8
  kv_heads: 4
  head_dim: 64
train: {steps: 8, batch_size: 4, seq_len: 1024}
data: {path: synthetic}
