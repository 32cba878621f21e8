# The mixture-of-experts reference workload: a small DeepSeek-V3 on random tokens, none dropped.
model:
  name: moe
  vocab_size: 8192
  layers: 4
  width: 512
  mlp_width: 1536
  heads: 8
  head_dim: 64
  mla: {q_rank: 192, kv_rank: 128, rope_dim: 32, value_dim: 64}
  moe: {experts: 32, top_k: 4, width: 256, shared_experts: 1, dense_layers: 1, routed_scale: 2.5}
train: {steps: 8, batch_size: 4, seq_len: 512}
data: {path: synthetic}
