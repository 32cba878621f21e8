"""This machine's side of JAX: devices, kernels, compiler options, the compile cache and the profiler."""
