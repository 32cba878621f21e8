# Every kind of parallelism, each on its own axis. Unless told otherwise, all devices go to fsdp.
# Choose it to mix kinds by their sizes alone, as in parallelism.tensor=4 parallelism.expert=2.
# Axes are in order of traffic: the last ones get the closest devices.
mesh_axes: [data, stage, fsdp, fsdp_transpose, context, expert, tensor_sequence, tensor]
data_sharding: [[data, stage, fsdp, fsdp_transpose, expert]]
logical_axis_rules:
  - [activation_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_embed_and_logits_batch, [data, stage, fsdp, fsdp_transpose, expert]]
  - [activation_length, [context]]
  - [activation_norm_length, [context, tensor_sequence]]
  - [layers, [stage]]
  - [exp, [expert]]
  - [vocab, [tensor_sequence, tensor]]
  - [heads, [tensor_sequence, tensor]]
  - [mlp, [tensor_sequence, tensor, fsdp_transpose]]
  - [embed, [fsdp, fsdp_transpose, context, expert]]
  - [embed, [fsdp, context, expert]]  # in the MLP, whose other dimension has fsdp_transpose
  - [q_lora, [fsdp, fsdp_transpose, context]]
  - [kv_lora, [fsdp, fsdp_transpose, context]]
