# A stub for each folder of csrc/. The headers there say what each class does.
# ruff: noqa: F403

from headrace.backends.cpu.kernels.attention import *
from headrace.backends.cpu.kernels.linear import *
from headrace.backends.cpu.kernels.recurrent import *
from headrace.backends.cpu.kernels.runtime import *
from headrace.backends.cpu.kernels.sampling import *

def supported_instruction_sets() -> list[str]: ...
def select(name: str | None = None) -> str:
    """Switch to `name`, else to HEADRACE_ISA, else to the fastest. Objects of different builds do not mix."""
