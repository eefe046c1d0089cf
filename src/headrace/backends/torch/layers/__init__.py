"""The parts of `models/blocks` on a device. Each is placed once, and then launches its kernels at every step."""
