# A DeepSeek-V3 with 128 experts, on random tokens, none dropped.
model:
  name: many-experts
  vocab_size: 8192
  layers: 3
  width: 384
  mlp_width: 1024
  heads: 6
  head_dim: 64
  mla: {q_rank: 128, kv_rank: 96, rope_dim: 32, value_dim: 64}
  moe: {experts: 128, top_k: 8, width: 192, shared_experts: 1, dense_layers: 1, routed_scale: 2.5}
train: {steps: 6, batch_size: 4, seq_len: 768}
data: {path: synthetic}
