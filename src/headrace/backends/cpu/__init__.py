"""The native back end: vector kernels in C++, with no PyTorch."""
