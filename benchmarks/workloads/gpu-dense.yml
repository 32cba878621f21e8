# A 1.3B-parameter Llama for one 80 GB GPU, on random tokens.
model:
  name: gpu-dense
  vocab_size: 32000
  layers: 24
  width: 2048
  mlp_width: 5504
  heads: 16
train: {steps: 12, batch_size: 16, seq_len: 2048}
data: {path: synthetic}
