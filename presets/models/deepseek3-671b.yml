# DeepSeek-V3 at its published size, without the multi-token prediction module.
model:
  name: deepseek3-671b
  vocab_size: 129280
  layers: 61
  width: 7168
  mlp_width: 18432
  heads: 128
  head_dim: 128
  max_length: 163840
  init_std: 0.006
  rope:
    yarn: {factor: 40, original_length: 4096}
  mla: {q_rank: 1536, kv_rank: 512, rope_dim: 64, value_dim: 128}
  moe:
    experts: 256
    top_k: 8
    width: 2048
    shared_experts: 1
    dense_layers: 3
    groups: 8
    top_groups: 4
    routed_scale: 2.5
