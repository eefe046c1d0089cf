"""Errors, times, and the card's peaks."""

import statistics
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

from benchmarks.gpu.setting import Row, Setting
from headrace.backends.torch.graphs import capture


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def attempt(name: str, measure: Callable[[], Row], required: bool = True) -> Row:
    """One case's failure must not hide the others. Only a `required` one fails its stage."""
    try:
        return {"name": name, **measure()}
    except Exception as error:
        row = {"name": name, "error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
        if required:
            traceback.print_exc()
            row["passed"] = False
        return row


def kernel_seconds(setting: Setting, launch: Callable[[], object]) -> float:
    """In a graph, as steps run, and with the chip's cache emptied before each replay."""
    if setting.rehearsal:
        return host_seconds(launch, repeats=1)
    (replay,) = capture([launch])
    return do_bench(replay, warmup=5, rep=30, return_mode="median") / 1000


def host_seconds(call: Callable[[], object], repeats: int) -> float:
    """The median. `call` must wait for the device."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


class Peaks(NamedTuple):
    bytes_per_second: float  # read and written by a plain copy
    operations_per_second: float  # of a large product in float16

    @classmethod
    def measure(cls, setting: Setting) -> "Peaks":
        side = setting.choose(8192, 64)
        source, target = torch.randn((2, 8, side, side), dtype=torch.float16, device=setting.device)
        copying = kernel_seconds(setting, lambda: target.copy_(source))
        multiplying = kernel_seconds(setting, lambda: source[0] @ source[1].T)
        return cls(2 * source.nbytes / copying, 2 * side**3 / multiplying)

    def row(self) -> Row:
        return {
            "name": "peaks",
            "gb_per_s": self.bytes_per_second / 1e9,
            "tflop_per_s": self.operations_per_second / 1e12,
        }

    def shares(self, seconds: float, least_bytes: float, operations: float) -> Row:
        return {
            "ms": 1000 * seconds,
            "bandwidth_share": least_bytes / seconds / self.bytes_per_second,
            "arithmetic_share": operations / seconds / self.operations_per_second,
        }
