"""The cores and memory that this process may really use, in a container or out of one."""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys in memory.stat


_CGROUP_VERSIONS = (
    # Above memory.high a process is not killed, but it is slowed until it is of no use.
    _MemoryFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_FREE_ON_NODE = re.compile(r" (?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores that we may run on, within the CPU quota; at least 1."""
    if platform.system() == "Darwin":  # a step would wait for a task on an efficiency core
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    for folder in _cgroups(root, "cpu"):
        version_2 = _read(folder / "cpu.max").split()
        quota, period = version_2 or (_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def free_memory(root: Path = _ROOT) -> int:
    """The bytes that we can still take, counting page cache as free."""
    free = _free_on_host(root)
    if nodes := _memory_nodes(root):
        free = min(free, sum(map(_free_on_node, nodes)))
    for folder in _cgroups(root, "memory"):
        statistics = _table(folder / "memory.stat")
        for files in _CGROUP_VERSIONS:
            page_cache = sum(statistics.get(key, 0) for key in files.page_cache)
            used = int(_read(folder / files.usage) or 0) - page_cache
            for name in files.limits:
                limit = _read(folder / name)
                if limit.isdigit():
                    free = min(free, int(limit) - max(used, 0))
    return max(free, 0)


def _free_on_host(root: Path) -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if platform.system() == "Darwin":
        percent_free = _sysctl("kern.memorystatus_level")  # what `memory_pressure` reports
        return total if percent_free is None else total * percent_free // 100
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable:")
    return total if kibibytes is None else kibibytes * 1024


def _memory_nodes(root: Path) -> list[Path]:
    """The folders of the NUMA nodes that `numactl --membind`, or else a cpuset, leaves us."""
    first_mapping = _read(root / "proc/self/numa_maps", most=256)  # for the whole file, Linux would walk every page
    bound = re.search(r"^\w+ bind\S*:([\d,-]+)", first_mapping)
    allowed = bound or re.search(r"Mems_allowed_list:\s*([\d,-]+)", _read(root / "proc/self/status"))
    folders = []
    for span in allowed[1].split(",") if allowed else ():
        first, _, last = span.partition("-")
        folders += [root / f"sys/devices/system/node/node{node}" for node in range(int(first), int(last or first) + 1)]
    return [folder for folder in folders if (folder / "meminfo").exists()]


def _free_on_node(folder: Path) -> int:
    return 1024 * sum(map(int, _FREE_ON_NODE.findall(_read(folder / "meminfo"))))


def _sysctl(name: str) -> int | None:
    """None for a name that this Mac lacks, as those with Intel's CPUs lack performance levels."""
    value = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    return int(value) if value.isdigit() else None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our control groups and their ancestors: a limit on any of them binds us."""
    mount = root / "sys/fs/cgroup"
    yield mount
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        hierarchy = mount / controller if controllers else mount  # version 2 has one, which names no controller
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield hierarchy / ancestor


def _read(path: Path, most: int = -1) -> str:
    try:
        with path.open(errors="replace") as file:
            return file.read(most).strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, _read(path).splitlines())}
