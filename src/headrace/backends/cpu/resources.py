"""The cores and memory that this process may really use, in a container or out of one."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")

# (limit, usage, the key in memory.stat of the page cache that can be reclaimed), for cgroup v2 and v1
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores that we may run on, within the CPU quota; at least 1."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    for folder in _cgroups(root, "cpu"):
        words = _read(folder / "cpu.max").split()
        quota, period = words or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, math.floor(int(quota) / int(period)))
    return max(cores, 1)


def free_memory(root: Path = _ROOT) -> int:
    """The bytes that we can still take, counting page cache as free."""
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable:")
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if kibibytes is None else kibibytes * 1024
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            limit = _read(folder / limit_file)
            if limit.isdigit():
                used = int(_read(folder / usage_file) or 0) - _table(folder / "memory.stat").get(cache_key, 0)
                free = min(free, int(limit) - used)
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control groups and their ancestors: a limit on any of them binds us."""
    mount = root / "sys/fs/cgroup"
    yield mount
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield (mount / controller if controllers else mount) / ancestor


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, _read(path).splitlines())}
