# The expert axis splits the experts inside MoE layers, and each sequence's length everywhere else.
# Choose it for a mixture of experts on long sequences, when the batch has fewer sequences than there are devices.
default_model: deepseek3-tiny
parallelism: {fsdp: -1, expert: 2}

mesh_axes: [data, stage, fsdp, expert]
data_sharding: [[data, stage, fsdp]]
logical_axis_rules:
  - [activation_batch, [data, fsdp]]
  - [activation_embed_and_logits_batch, [data, stage, fsdp]]
  - [activation_length, [expert]]
  - [layers, [stage]]
  - [exp, [expert]]
  - [embed, [fsdp, expert]]
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
