# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"
"""All of a step's page copies, for every layer, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    layers, sides, pages = cache.shape[:3]
    page_size = cache.stride(2)
    _copy_pages[layers * sides, triton.cdiv(page_size, BLOCK)](cache, copies, len(copies), pages, page_size, BLOCK)


@triton.jit(do_not_specialize=["count", "pages"])
def _copy_pages(cache, copies, count, pages, page_size: tl.constexpr, block: tl.constexpr):
    """A program has the same few elements of every page, so it can make the copies in order by itself."""
    first_page = tl.program_id(0).to(tl.int64) * pages
    element = tl.program_id(1) * block + tl.arange(0, block)
    inside = element < page_size
    for copy in range(count):
        source = first_page + tl.load(copies + 2 * copy)
        target = first_page + tl.load(copies + 2 * copy + 1)
        values = tl.load(cache + source * page_size + element, inside)
        tl.store(cache + target * page_size + element, values, inside)
        tl.debug_barrier()  # the next copy may read what this one wrote
