import os
import platform
import subprocess
from types import SimpleNamespace

import pytest

from headrace.backends.cpu.resources import free_memory, usable_cores

GIB, MIB = 1 << 30, 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 16 cores and 60 GiB free, and these files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    def write(files):
        for name, text in {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {60 * MIB} kB\n", **files}.items():
            path = tmp_path / name.replace("@", "sys/fs/cgroup/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n" if name != "proc/meminfo" else text)
        return tmp_path

    return write


@pytest.mark.parametrize(
    "files,cores",
    [
        ({}, 16),
        ({"@cpu.max": "max 100000"}, 16),
        ({"@cpu.max": "200000 100000"}, 2),
        ({"@cpu.max": "50000 100000"}, 1),
        ({"@cpu.max": "6400000 100000"}, 16),
        ({"proc/self/cgroup": "0::/pod/app", "@pod/cpu.max": "300000 100000", "@pod/app/cpu.max": "max 100000"}, 3),
        (
            {"proc/self/cgroup": "2:cpu,cpuacct:/x", "@cpu/cpu.cfs_quota_us": 400000, "@cpu/cpu.cfs_period_us": 100000},
            4,
        ),
        ({"proc/self/cgroup": "2:cpu:/", "@cpu/cpu.cfs_quota_us": -1, "@cpu/cpu.cfs_period_us": 100000}, 16),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)},
            8,
        ),
    ],
)
def test_threads_are_the_physical_cores_within_the_quota(machine, files, cores):
    assert usable_cores(machine(files)) == cores


@pytest.mark.parametrize(
    "files,gibibytes",
    [
        ({"@memory.max": "max"}, 60),
        ({"@memory.max": 8 * GIB, "@memory.current": 7 * GIB, "@memory.stat": f"anon 1\ninactive_file {6 * GIB}"}, 7),
        ({"@memory.max": 8 * GIB, "@memory.current": 7 * GIB, "@memory.stat": f"anon 1\nactive_file {6 * GIB}"}, 7),
        ({"@memory.max": "max", "@memory.high": 4 * GIB, "@memory.current": GIB}, 3),
        ({"@memory.max": 100 * GIB, "@memory.current": GIB}, 60),
        (
            {
                "proc/self/cgroup": "4:memory:/job",
                "@memory/job/memory.limit_in_bytes": 4 * GIB,
                "@memory/job/memory.usage_in_bytes": 2 * GIB,
                "@memory/job/memory.stat": f"total_inactive_file {GIB // 2}\ntotal_active_file {GIB // 2}",
            },
            3,
        ),
    ],
)
def test_free_memory_respects_the_limit_and_counts_page_cache_as_free(machine, files, gibibytes):
    assert free_memory(machine(files)) == gibibytes * GIB


@pytest.mark.parametrize(
    "policy,cpuset,gibibytes",
    [
        ("default", "0-2", 60),
        ("interleave:0-1", "0-2", 60),
        ("prefer:0", "0-2", 60),
        ("bind:1", "0-2", 22),
        ("bind=static:0,2", "0-2", 44),
        ("default", "0-1", 34),
    ],
)
def test_free_memory_is_that_of_the_nodes_that_we_are_bound_to(machine, policy, cpuset, gibibytes):
    files = {
        "proc/self/numa_maps": f"55d0c0a00000 {policy} file=/usr/bin/python mapped=1 N0=1 kernelpagesize_kB=4",
        "proc/self/status": f"Mems_allowed:\t00000007\nMems_allowed_list:\t{cpuset}",
    }
    for node in range(3):
        sizes = {"MemTotal": 40, "MemFree": 10 * (node + 1), "Active(anon)": 5, "Active(file)": 1, "Inactive(file)": 1}
        lines = [f"Node {node} {name}:   {size * MIB} kB" for name, size in sizes.items()]
        files[f"sys/devices/system/node/node{node}/meminfo"] = "\n".join(lines)
    assert free_memory(machine(files)) == gibibytes * GIB


@pytest.mark.parametrize(("levels", "cores"), [({"hw.perflevel0.physicalcpu": "8\n"}, 8), ({}, 12)])
def test_a_mac_counts_its_performance_cores_and_the_memory_that_is_not_in_use(tmp_path, monkeypatch, levels, cores):
    answers = {"hw.physicalcpu": "12\n", "kern.memorystatus_level": "25\n"} | levels
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": MIB, "SC_PAGE_SIZE": 16384}.get)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: SimpleNamespace(stdout=answers.get(command[-1], "")))
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (cores, 4 * GIB)
