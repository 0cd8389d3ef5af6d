"""CPU and GPU kernels."""
