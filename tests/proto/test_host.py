"""Limits as the kernel's files state them, in the layouts that containers have."""

import os
from pathlib import Path

import pytest

from plimsoll_launcher.plan.command import make_plan
from plimsoll_launcher.settings import Settings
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


CONTAINER = "c0ffee12" * 8
POD = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod0a1b_2c3d.slice"
POD_V1 = "kubepods/burstable/pod0a1b-2c3d"
PODMAN_POD = f"machine.slice/machine-libpod_pod_{CONTAINER}.slice"
SERVICE = "system.slice/llm.service"
SESSION = "user.slice/user-1000.slice/session-3.scope"
LAUNCHER = 50


def process(pid, command, parent=1, size=MIB, cgroup=None):
    """In the launcher's cgroup, unless another is named."""
    return {"pid": pid, "command": command, "parent": parent, "size": size, "cgroup": cgroup}


def tree(version, own, limits, others=(), *, parent=1, used=0, mounted=""):
    """The files that the launcher sees from the cgroup `own`, with its router running."""
    top = "sys/fs/cgroup" if version == 2 else "sys/fs/cgroup/memory"
    kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
    files = {
        "proc/self/cgroup": f"{'0:' if version == 2 else '4:memory'}:{Path('/', mounted, own)}",
        "proc/self/mountinfo": f"30 24 0:26 /{mounted} /{top} rw - {kind}",
    }
    limit, usage = ("max", "current") if version == 2 else ("limit_in_bytes", "usage_in_bytes")
    for cgroup, size in limits.items():
        files[f"{top}/{cgroup}/memory.{limit}"] = size
        files[f"{top}/{cgroup}/memory.{usage}"] = used
    ours = [
        process(LAUNCHER, "plimsoll serve", parent, 40 * MIB),
        process(LAUNCHER + 1, "python -m plimsoll_router.frontend", LAUNCHER, 90 * MIB),
    ]
    for each in (*ours, *others):
        members = f"{top}/{own if each['cgroup'] is None else each['cgroup']}/cgroup.procs"
        files[members] = f"{files.get(members, '')}{each['pid']}\n"
        if each["pid"]:
            size = each["size"] // 1024
            files[f"proc/{each['pid']}/cmdline"] = each["command"].replace(" ", "\0")
            files[f"proc/{each['pid']}/status"] = (
                f"Name:\t{each['command'].split()[0][:15]}\nPid:\t{each['pid']}\n"
                f"PPid:\t{each['parent'] if each['pid'] > 1 else 0}\n"
                f"VmSize:\t{size + 9000} kB\nVmRSS:\t{size + 5000} kB\nVmData:\t{size} kB\n"
                f"RssAnon:\t{size:8} kB\nRssFile:\t5000 kB"
            )
    return files | {"proc/self/status": files[f"proc/{LAUNCHER}/status"]}


def in_container(*others, **options):
    return {"own": "", "limits": {"": 8 * GIB}, "others": others, **options}


def under(cgroup, own, *others, **options):
    return {"own": own, "limits": {cgroup: 8 * GIB}, "others": others, **options}


SYSTEMD = [
    process(1, "systemd", size=12 * MIB, cgroup="init.scope"),
    process(9, "systemd-journald", size=30 * MIB, cgroup="system.slice/systemd-journald.service"),
]
SIDECAR = process(0, "envoy", cgroup=f"{POD}/cri-containerd-abc.scope")
DATABASE = process(70, "postgres", size=200 * MIB, cgroup="system.slice/postgresql.service")
DEDICATED = {
    "a container": in_container(parent=0),
    "no cgroup namespace": under(f"docker/{CONTAINER}", f"docker/{CONTAINER}"),
    "a mount that starts at the container": in_container(mounted=f"docker/{CONTAINER}"),
    "an init and a shell": in_container(process(1, "tini"), process(7, "bash run.sh"), parent=7),
    "a wrapper": in_container(process(1, "python entrypoint.py", size=60 * MIB)),
    "an operator's shell": in_container(process(80, "bash", 0, 9 * MIB), process(81, "top", 80)),
    "a health check in Python": in_container(
        process(1, "sh"), process(80, "python -c", 0, 11 * MIB)
    ),
    "a wrapper in a notebook's folder": in_container(process(1, "python /home/jupyter/start.py")),
    "a Podman pod": under(PODMAN_POD, f"{PODMAN_POD}/libpod-{CONTAINER}.scope"),
    "a service": under(SERVICE, SERVICE),
    "a user's service": under(*["user.slice/user-1.slice/user@1.service/llm.service"] * 2),
    "systemd in a container": under("", SERVICE, *SYSTEMD),
    "a pod with a sidecar": under(POD, f"{POD}/crio-{CONTAINER}.scope", SIDECAR, used=GIB),
    "a pod without systemd": under(POD_V1, f"{POD_V1}/{CONTAINER}"),
}
SHARED = {
    "a slice with nothing else in it yet": under("system.slice", SERVICE),
    "a user's slice": under("user.slice/user-1000.slice", SESSION),
    "a login session": under(SESSION, SESSION),
    "a user's manager": under("user.slice/user@1.service", "user.slice/user@1.service/a.scope"),
    "a node's pods": under("kubepods.slice", f"{POD}/crio-{CONTAINER}.scope"),
    "a node's pods without systemd": under("kubepods", f"{POD_V1}/{CONTAINER}"),
    "all of Docker": under("docker", f"docker/{CONTAINER}"),
    "a mount that starts at a slice": under("", "llm.service", mounted="team.slice"),
    "a notebook": in_container(process(1, "python -m jupyter lab", size=90 * MIB)),
    "a worker of a task queue": in_container(process(1, "python /bin/celery worker")),
    "an application that embeds it": in_container(process(1, "java -jar app.jar", size=GIB)),
    "another program's container": in_container(process(1, "nginx"), parent=0),
    "a second server": in_container(process(1, "sh"), process(60, "plimsoll serve", 1, 40 * MIB)),
    "processes that cannot be seen": in_container(process(0, "unknown")),
    "cron": under(*["system.slice/cron.service"] * 2, process(7, "cron"), parent=7),
    "systemd in a container with a database": under("", SERVICE, *SYSTEMD, DATABASE),
    "a login to a container": under("", SESSION, *SYSTEMD),
    "a pod that it is the sidecar of": under(POD, f"{POD}/a.scope", SIDECAR, used=5 * GIB),
    "a notebook's pod": under(POD, f"{POD}/a.scope", process(1, "jupyter-lab", size=90 * MIB)),
}
both_versions = pytest.mark.parametrize("version", [1, 2])


@both_versions
@pytest.mark.parametrize("case", DEDICATED)
def test_a_limit_that_was_set_for_plimsoll_is_filled(host, version, case):
    room = 8 * GIB - DEDICATED[case].get("used", 0)
    limit = host(tree(version, **DEDICATED[case])).memory_limit(None, 0)
    assert limit == MemoryLimit(room, "the cgroup", is_granted=True)


@both_versions
@pytest.mark.parametrize("case", SHARED)
def test_a_shared_limit_is_only_a_ceiling(host, version, case):
    machine, room = host(tree(version, **SHARED[case])), 8 * GIB - SHARED[case].get("used", 0)
    assert machine.memory_limit(None, 0) == MemoryLimit(room, "a shared cgroup", is_granted=False)
    assert machine.memory_limit(GIB, 0) == MemoryLimit(GIB, "--memory-limit")
    assert machine.memory_limit(12 * GIB, 0) == MemoryLimit(room, "a shared cgroup")
    assert machine.available_memory() == room


@both_versions
@pytest.mark.parametrize(
    ("slice_limit", "expected"),
    [
        (12 * GIB, MemoryLimit(8 * GIB, "the cgroup")),
        (6 * GIB, MemoryLimit(6 * GIB, "a shared cgroup", is_granted=False)),
    ],
)
def test_a_dedicated_service_inside_a_shared_slice(host, version, slice_limit, expected):
    files = tree(version, SERVICE, {SERVICE: 8 * GIB, "system.slice": slice_limit})
    assert host(files).memory_limit(None, 0) == expected


@pytest.mark.parametrize(("cgroup", "is_filled"), [("system.slice", False), (SERVICE, True)])
def test_plan_follows_the_same_rule(host, monkeypatch, tiny_model, cgroup, is_filled):
    machine = host(tree(2, SERVICE, {cgroup: 128 * GIB}), free=60 * GIB)
    monkeypatch.setattr("plimsoll_launcher.plan.machine.Host", lambda: machine)
    pool = make_plan(Settings(model_id=str(tiny_model))).memory["pool"]
    assert pool > 55 * GIB if is_filled else 1.9 * GIB < pool <= 2 * GIB
