# A DeepSeek-V3 with 128 experts, on random tokens, none dropped.
model:
  name: many-experts
  vocab_size: 8192
  layers: 3
  width: 448
  mlp_width: 1216
  heads: 7
  head_dim: 64
  mla: {q_rank: 128, kv_rank: 96, rope_dim: 32, value_dim: 64}
  moe: {experts: 128, top_k: 6, width: 160, shared_experts: 1, dense_layers: 1, routed_scale: 2.5}
train: {steps: 6, batch_size: 3, seq_len: 896}
data: {path: synthetic}
