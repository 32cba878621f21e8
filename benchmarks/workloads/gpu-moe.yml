# A DeepSeek-V3 with 64 experts and 2.3B parameters for one 80 GB GPU, on random tokens, none dropped.
model:
  name: gpu-moe
  vocab_size: 32000
  layers: 6
  width: 2048
  mlp_width: 5504
  heads: 16
  head_dim: 128
  mla: {q_rank: 768, kv_rank: 512, rope_dim: 64, value_dim: 128}
  moe: {experts: 64, top_k: 8, width: 1024, shared_experts: 1, dense_layers: 1, routed_scale: 2.5}
train: {steps: 12, batch_size: 8, seq_len: 2048}
data: {path: synthetic}
