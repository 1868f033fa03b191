"""The CUDA stand-in: the script sees simulated GPUs, while its tensors stay on the CPU."""
