# The pipeline reference workload: a small DeepSeek-V3 on 8 devices, with random tokens and none dropped.
model:
  name: pipeline
  vocab_size: 4096
  layers: 5
  width: 256
  mlp_width: 768
  heads: 4
  head_dim: 32
  mla: {q_rank: 96, kv_rank: 64, rope_dim: 16, value_dim: 32}
  moe: {experts: 16, top_k: 2, width: 128, shared_experts: 1, dense_layers: 1, routed_scale: 2.5}
train: {steps: 8, batch_size: 16, seq_len: 256}
data: {path: synthetic}
custom_mesh_and_rule: ds3-large-pp
parallelism: {stage: 2, fsdp: 2, expert: 2}
pipeline: {microbatches: 4}
