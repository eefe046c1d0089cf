"""The PyTorch back end: Triton-language kernels on NVIDIA GPUs, and plain PyTorch on the CPU."""
