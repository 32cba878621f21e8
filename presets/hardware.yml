# Facts about accelerators, keyed by the start of JAX's device_kind. The first match counts.
# flops: peak dense bfloat16 operations a second, for one JAX device.
# Sources: NVIDIA's data sheets as tabulated by torchtitan's get_peak_flops; for TPUs, JAX's tpu_info module.
NVIDIA A100: {flops: 312.0e+12}
NVIDIA H100 PCIe: {flops: 756.0e+12}
NVIDIA H100 NVL: {flops: 835.0e+12}
NVIDIA H100: {flops: 989.0e+12}
NVIDIA H200 NVL: {flops: 835.0e+12}
NVIDIA H200: {flops: 989.0e+12}
NVIDIA B200: {flops: 2250.0e+12}
TPU v4 lite: {flops: 137.0e+12}
TPU v4: {flops: 275.0e+12}
TPU v5 lite: {flops: 197.0e+12}
TPU v5e: {flops: 197.0e+12}
TPU v5: {flops: 459.0e+12}
TPU v6: {flops: 920.0e+12}
