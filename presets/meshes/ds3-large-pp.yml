# Pipeline, expert and fully sharded parallelism together.
# Choose it for a DeepSeek-style model on more devices than FSDP can feed; give `data` the slow network between slices.
default_model: deepseek3-tiny
parallelism: {stage: 2, fsdp: -1, expert: 2}

mesh_axes: [data, stage, fsdp, tensor, expert]
data_sharding: [[data, stage, fsdp, expert]]
logical_axis_rules:
  - [activation_batch, [data, fsdp, expert]]
  - [activation_embed_and_logits_batch, [data, stage, fsdp, expert]]
  - [activation_batch_moe, [data, fsdp, expert]]
  - [activation_batch_no_exp_moe, [data, fsdp]]
  - [layers, [stage]]
  - [exp, [expert]]
  - [vocab, [tensor]]
  - [heads, [tensor]]
  - [mlp, [tensor]]
  - [mlp_moe, [tensor]]
  - [embed, [fsdp, expert]]
  - [embed_moe, [fsdp, expert]]
  - [embed_no_exp_moe, [fsdp]]
  # Not over expert too: these ranks are too small for that once expert x fsdp passes 512.
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
