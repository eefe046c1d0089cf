"""Counts the memory of the tensors that PyTorch's operations really make."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ALIGNMENT = 512  # of the blocks that PyTorch takes on a GPU


class MetaAllocations(TorchDispatchMode):
    """The meta device stands in for a GPU. What is copied from it arrives as zeros."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self._known = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self._known:
            size = -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT
            self._known.add(id(storage))
            weakref.finalize(storage, self._release, id(storage), size)
            self.live += size
            self.peak = max(self.peak, self.live)

    def _release(self, key, size):
        self._known.remove(key)
        self.live -= size
