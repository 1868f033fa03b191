"""The CUDA stand-in: the script sees simulated GPUs, while its tensors stay on the CPU."""

SAME_ON_A_GPU = "torch raises this error on a real GPU too."
