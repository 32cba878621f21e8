# Every part of DeepSeek-V3, at a size that trains on a laptop.
model:
  name: deepseek3-tiny
  layers: 4
  width: 128
  mlp_width: 384
  heads: 4
  head_dim: 32
  init_std: 0.07
  rope:
    yarn: {factor: 4, original_length: 128}
  mla: {q_rank: 64, kv_rank: 32, rope_dim: 16, value_dim: 32}
  moe:
    experts: 8
    top_k: 2
    width: 64
    shared_experts: 1
    dense_layers: 1
    groups: 4
    top_groups: 2
    routed_scale: 2.5
    bias_rate: 1.0e-2
    balance_weight: 1.0e-2
