"""`Kernels` in the Triton language. None of them reads anything back to the host, so all can be captured in a graph."""

from headrace.backends.torch.kernels.attention import attend
from headrace.backends.torch.kernels.pages import copy_pages
from headrace.backends.torch.kernels.product import packed_product
from headrace.backends.torch.kernels.rope import rotate_and_store
from headrace.backends.torch.kernels.rows import add_norm, gated_silu

__all__ = ["add_norm", "attend", "copy_pages", "gated_silu", "packed_product", "rotate_and_store"]
