"""Describe this machine, for a bug report."""

import argparse
import os
import platform
import re
import resource
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from headrace import __version__
from headrace.backends.cpu.resources import free_memory, usable_cores

_PACKAGES = (
    *("aiohttp", "grpcio", "httptools", "huggingface_hub", "jinja2", "llguidance", "msgspec", "numpy"),
    *("prometheus-client", "protobuf", "ray", "starlette", "tokenizers", "torch", "triton", "uvicorn", "uvloop"),
)
# Whole names and no patterns: a variable that nobody foresaw may hold a secret.
_VARIABLES = (
    *("HEADRACE_ISA", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF", "HF_HUB_OFFLINE"),
    *("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
)
_VECTOR_FEATURE = re.compile(r"avx|amx|fma|f16c|asimd|sve|i8mm|bf16")
_GPU_FIELDS = "index,name,memory.total,memory.used,driver_version,compute_cap,pcie.link.gen.max,pcie.link.width.max"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    sections = {
        "Versions": _table(_versions()),
        "CPU": _table(_cpu()),
        "Limits": _table(_limits()),
        "GPUs": _nvidia_smi(f"--query-gpu={_GPU_FIELDS}", "--format=csv"),
        "GPU topology": _nvidia_smi("topo", "-m"),
        "Environment": _table({name: os.environ[name] for name in _VARIABLES if name in os.environ}),
    }
    print("\n\n".join(f"== {title} ==\n{text or 'none'}" for title, text in sections.items()))


def _versions() -> dict[str, str]:
    versions = {"headrace": __version__, "Python": platform.python_version(), "System": platform.platform()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _cpu() -> dict[str, str]:
    fields: dict[str, str] = {}
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    features = (fields.get("flags") or fields.get("Features", "")).split()
    return {
        "Model": fields.get("model name") or platform.machine(),
        "Logical CPUs": str(os.cpu_count()),
        "Vector features": " ".join(filter(_VECTOR_FEATURE.search, features)) or "unknown",
        "Kernels that run here": _instruction_sets(),
    }


def _instruction_sets() -> str:
    try:
        from headrace.backends.cpu import kernels
    except ImportError as error:  # the very thing that the report may be about
        return f"none: {error}"
    return " ".join(kernels.supported_instruction_sets())


def _limits() -> dict[str, str]:
    limits = {"Usable cores": str(usable_cores()), "Free memory": f"{free_memory() / 2**30:.1f} GiB"}
    with suppress(OSError):
        limits["Shared memory"] = f"{shutil.disk_usage('/dev/shm').total / 2**30:.1f} GiB"
    for name, kind in {"Open files": resource.RLIMIT_NOFILE, "Address space": resource.RLIMIT_AS}.items():
        soft, _ = resource.getrlimit(kind)
        limits[name] = "unlimited" if soft == resource.RLIM_INFINITY else str(soft)
    return limits


def _nvidia_smi(*arguments: str) -> str:
    try:
        result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=20)
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi failed: {error}"
    return re.sub(r"\x1b\[\d*m", "", result.stdout + result.stderr).rstrip()  # it underlines its headings


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name + ':':<25} {value}" for name, value in rows.items())
