# Facts about accelerators, for one JAX device. Sizes are in bytes, and speeds are for one second.
#
#   kind              JAX's device_kind
#   flops             peak dense bfloat16 operations
#   memory            its memory, and memory_bandwidth its speed
#   node              the devices that share the fast links: an NVLink node, or the largest TPU slice
#   link_bandwidth    what a device can send to its node: over NVLink, or both ways along one axis of the torus
#   network_bandwidth what a device can send to other nodes
#   torus             the dimensions of a TPU slice
#   compiler          what XLA needs to compile for a GPU that is absent
#
# Sources:
#   flops: NVIDIA's data sheets as tabulated by torchtitan's get_peak_flops; for TPUs, JAX's tpu_info module.
#   GPU memory, its bandwidth and `compiler`: github.com/openxla/xla, xla/backends/gpu/target_config/specs.
#   NVLink, the H100's network and the other TPU figures: github.com/jax-ml/scaling-book, gpus.md and tpus.md.
#     A TPU host's 25 GB/s of network is divided among its chips.
#   The H200's network: github.com/pytorch/torchtitan, benchmarks/llama3-8b_h200_202506_trainy-whitefiber.md.
#   The A100's: alpha-one-index.github.io/ai-infra-index/specs/networking-interconnects.html.
#   The B200's: rillor.com/insights/connectx-7-vs-connectx-8-and-nvlink5.

chips:
  a100:
    kind: NVIDIA A100-SXM4-80GB
    flops: 312.0e+12
    memory: 85100068864
    memory_bandwidth: 2039.0e+9
    node: 8
    link_bandwidth: 300.0e+9
    network_bandwidth: 25.0e+9
    compiler: {capability: 8, core_count: 108, fpus_per_core: 64, clock_rate_ghz: 1.41, l2_cache_size: 41943040,
               shared_memory_per_core: 167936, shared_memory_per_block_optin: 166912}
  h100: &h100
    kind: NVIDIA H100 80GB HBM3
    flops: 989.0e+12
    memory: 84942979072
    memory_bandwidth: 3352.0e+9
    node: 8
    link_bandwidth: 450.0e+9
    network_bandwidth: 50.0e+9
    compiler: {capability: 9, core_count: 132, fpus_per_core: 128, clock_rate_ghz: 1.98, l2_cache_size: 52428800,
               shared_memory_per_core: 233472, shared_memory_per_block_optin: 232448}
  h200:
    <<: *h100
    kind: NVIDIA H200
    memory: 151397597184
    memory_bandwidth: 4800.0e+9
  b200:
    kind: NVIDIA B200
    flops: 2250.0e+12
    memory: 191502876672
    memory_bandwidth: 7672.0e+9
    node: 8
    link_bandwidth: 900.0e+9
    network_bandwidth: 50.0e+9
    compiler: {capability: 10, core_count: 148, fpus_per_core: 128, clock_rate_ghz: 1.965, l2_cache_size: 132644864,
               shared_memory_per_core: 233472, shared_memory_per_block_optin: 232448}
  v4:
    kind: TPU v4
    flops: 275.0e+12
    memory: 32000000000
    memory_bandwidth: 1200.0e+9
    node: 4096
    link_bandwidth: 90.0e+9
    network_bandwidth: 6.25e+9
    torus: 3
  v5e:
    kind: TPU v5 lite
    flops: 197.0e+12
    memory: 16000000000
    memory_bandwidth: 810.0e+9
    node: 256
    link_bandwidth: 100.0e+9
    network_bandwidth: 3.125e+9
    torus: 2
  v5p:
    kind: TPU v5
    flops: 459.0e+12
    memory: 96000000000
    memory_bandwidth: 2800.0e+9
    node: 8960
    link_bandwidth: 200.0e+9
    network_bandwidth: 6.25e+9
    torus: 3
  v6e:
    kind: TPU v6 lite
    flops: 920.0e+12
    memory: 32000000000
    memory_bandwidth: 1600.0e+9
    node: 256
    link_bandwidth: 200.0e+9
    network_bandwidth: 3.125e+9
    torus: 2

# The flops of other devices, for a run's MFU, by the start of their device_kind. The first match counts.
other_flops:
  NVIDIA A100: 312.0e+12
  NVIDIA H100 PCIe: 756.0e+12
  NVIDIA H100 NVL: 835.0e+12
  NVIDIA H100: 989.0e+12
  NVIDIA H200 NVL: 835.0e+12
  NVIDIA H200: 989.0e+12
  TPU v4 lite: 137.0e+12
  TPU v5e: 197.0e+12
  TPU v5p: 459.0e+12
  TPU v6: 920.0e+12
