"""`Kernels` in the Triton language. None of them reads anything back to the host, so all can be captured in a graph."""

from headrace.backends.torch.kernels.activations import activate
from headrace.backends.torch.kernels.attention import attend
from headrace.backends.torch.kernels.convolution import convolve
from headrace.backends.torch.kernels.delta_rule import delta_rule
from headrace.backends.torch.kernels.grouped import grouped_product, mix_rows
from headrace.backends.torch.kernels.norms import add_norm, normalize
from headrace.backends.torch.kernels.pages import copy_pages
from headrace.backends.torch.kernels.product import packed_product
from headrace.backends.torch.kernels.rope import rotate_and_store

__all__ = [
    "activate",
    "add_norm",
    "attend",
    "convolve",
    "copy_pages",
    "delta_rule",
    "grouped_product",
    "mix_rows",
    "normalize",
    "packed_product",
    "rotate_and_store",
]
