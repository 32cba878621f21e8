# Fully sharded data parallelism over two axes, which split different dimensions of the MLP and expert weights.
# Choose it when there are too many devices for the model's width alone to divide among them.
parallelism: {fsdp: -1, fsdp_transpose: 2}

mesh_axes: [data, fsdp, fsdp_transpose]
data_sharding: [[data, fsdp, fsdp_transpose]]
logical_axis_rules:
  - [activation_batch, [data, fsdp, fsdp_transpose]]
  - [vocab, [fsdp_transpose]]
  - [heads, [fsdp_transpose]]
  - [mlp, [fsdp_transpose]]
  - [embed, [fsdp]]
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
