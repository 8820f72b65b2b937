"""Limits as the kernel's files state them, in the layouts that containers have."""

import os

import pytest

from plimsoll_proto.host import Host, MemoryLimit
from plimsoll_proto.sizes import GIB, MIB

V2 = {
    "proc/self/cgroup": "0::/pod/container",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
    "sys/fs/cgroup/pod/container/memory.max": "max",
    "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 3 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
}
# Docker without a cgroup namespace: the path is the host's, and the mount begins at its end.
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:cpuset:/docker/abc",
    "proc/self/mountinfo": (
        "1 0 0:1 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "2 0 0:2 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"
    ),
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 350000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}
UNLIMITED = V1 | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def make(files, free=16 * GIB):
        for name, content in (files | {"proc/meminfo": f"MemAvailable: {free // 1024} kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return Host(tmp_path)

    return make


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_the_least_limit_counts_less_what_others_hold_but_not_cached_files(host, files):
    ours = 100 * MIB
    assert host(files).available_memory() == 3 * GIB
    assert host(files).memory_limit(None, ours) == MemoryLimit(3 * GIB + ours, "the cgroup")
    assert host(files).memory_limit(8 * GIB, ours).source == "the cgroup"
    assert host(files).memory_limit(GIB, ours) == MemoryLimit(GIB, "--memory-limit")
    assert host(files, free=GIB).memory_limit(None, 0) == MemoryLimit(GIB, "free memory")


@pytest.mark.parametrize("files", [UNLIMITED, {}])
def test_without_a_limit_free_memory_is_not_ours_for_the_taking(host, files):
    assert host(files).memory_limit(None, 0) == MemoryLimit(16 * GIB, "free memory", False)
    assert host(files).cpu_count() == 8


def test_threads_follow_the_cpu_quota(host):
    assert host(V1).cpu_count() == host(V2).cpu_count() == 3
    assert host(V2 | {"sys/fs/cgroup/pod/cpu.max": "20000 100000"}).cpu_count() == 1
