# Fully sharded data parallelism over one axis.
# Choose it when one layer's weights fit on a device and every device gets at least one sequence.
mesh_axes: [fsdp]
data_sharding: [[fsdp]]
logical_axis_rules:
  - [activation_batch, [fsdp]]
  - [activation_batch_moe, [fsdp]]
  - [activation_embed_and_logits_batch, [fsdp]]
  - [embed, [fsdp]]
  - [embed_moe, [fsdp]]
  - [embed_no_exp_moe, [fsdp]]
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
