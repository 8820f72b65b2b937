"""A pod's container, run as OpenShift would run it, with this checkout in place of the image.

It is process 1 of its own namespaces, under a UID that has no passwd entry and no capabilities.
Its root is a read-only tmpfs with the system and this Python bound into it, which also gets it
past any closed folders above them. It shares our network, so its ports are swapped for free ones
and it listens on 127.0.0.1.
"""

import base64
import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.deploy import image
from tests.deploy.chart import EXAMPLES, container, container_port, of_kind
from tests.deploy.programs import free_ports
from tests.support.certificates import authority
from tests.support.server import COMMAND, PATIENCE, ROOT, Server, wait_until

UID = 1000910000
IN_CLUSTER = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
# The chart's values for a model in the folder /models.
ON_CPU = EXAMPLES["cpu"] | {
    "model": {
        "id": "/models",
        "name": "tiny",
        "volume": {"persistentVolumeClaim": {"claimName": "a"}},
    },
    "env": {"MAX_BATCH_TOTAL_TOKENS": 1024},
}
_STAGE = "cpu"
_SYSTEM = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/dev"]
_PACKAGES = ["plimsoll_launcher", "plimsoll_proto", "plimsoll_router", "plimsoll_shard"]
_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
_SETPRIV = [
    *("setpriv", "--reuid", UID, "--regid", 0, "--clear-groups", "--pdeathsig", "KILL"),
    *("--no-new-privs", "--bounding-set", "-all", "--inh-caps", "-all"),
]


def _python_folders():
    packages = [Path(importlib.util.find_spec(name).origin).parents[1] for name in _PACKAGES]
    folders = {Path(each) for each in [sys.prefix, sys.base_prefix, *sys.path, *packages]}
    folders = {each for each in folders if each.is_absolute() and each.is_dir()} - {ROOT}
    bound = {*folders, *map(Path, _SYSTEM)}
    folders = [each for each in folders if bound.isdisjoint(each.parents)]
    for folder in folders:
        assert folder.stat().st_mode & 0o005 == 0o005, (
            f"UID {UID} cannot read {folder}. Clone and install with a umask of 022."
        )
    return folders


def _require_namespaces():
    has_tools = shutil.which("unshare") and shutil.which("setpriv")
    assert has_tools, "Running a pod needs unshare and setpriv, from util-linux."
    assert subprocess.run([*_UNSHARE, "true"]).returncode == 0, (
        "Running a pod needs root, with the right to make mount and PID namespaces (CAP_SYS_ADMIN)."
    )


class Pod(Server):
    """`contents` gives a folder for each volume that nothing else fills, by its mount path.

    `objects` has the Secrets that it refers to, and `injected` the variables that a cluster adds.
    """

    def __init__(self, template, folder, contents, *, objects=(), injected=None):
        _require_namespaces()
        self.template, self.container = template, container(template)
        self._secrets = folder / "secrets"
        self.update_secrets(objects)
        self._ports = dict(zip([80, 8080, 8033], free_ports(3), strict=True))
        environment = {
            "PATH": f"{COMMAND.parent}:/usr/bin:/bin",
            **image.environment(_STAGE),
            "HOSTNAME": "pod-7d9f",
            **(injected or {}),
            **{each["name"]: _value(each, objects) for each in self.container.get("env", [])},
        }
        words = [
            *(f"{name}={value}" for name, value in environment.items()),
            *(self.container.get("command") or image.entry_point(_STAGE)),
            *self.container.get("args", []),
        ]
        (workdir,) = image.instructions(_STAGE, "WORKDIR")
        root = folder / "root"
        script = [
            *self._mounts(root, contents),
            [
                "exec",
                "chroot",
                root,
                *_SETPRIV,
                "env",
                "-i",
                "-C",
                workdir,
                *map(self._move, words),
            ],
        ]
        text = "\n".join(shlex.join(map(str, line)) for line in script)
        super().__init__(command=[*_UNSHARE, "sh", "-ec", f"umask 022\n{text}"])

    def _move(self, word):
        for port, free in self._ports.items():
            word = re.sub(rf"(?i)(?<=port=){port}$", str(free), word)
        return word.replace("=0.0.0.0", "=127.0.0.1")

    def _mounts(self, root, contents):
        def bind(source, path, mode="ro"):
            target = f"{root}{path}"
            yield ["mkdir", "-p", target] if Path(source).is_dir() else ["touch", target]
            yield ["mount", "--rbind", "-o", mode, source, target]

        def make(kind, path, options):
            yield ["mkdir", "-p", f"{root}{path}"]
            yield ["mount", "-t", kind, "-o", options, kind, f"{root}{path}"]

        yield from make("tmpfs", "", "mode=755")
        yield from make("proc", "/proc", "rw")
        for path in filter(os.path.exists, _SYSTEM):
            yield from bind(path, path)
        for (source,), destination in image.copies(_STAGE):
            yield from bind(ROOT / source, destination)
        volumes = {each["name"]: each for each in self.template["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            path = mount["mountPath"]
            if "emptyDir" in volumes[mount["name"]]:
                yield from make("tmpfs", path, "mode=777")
            elif (self._secrets / mount["name"]).exists():
                yield from bind(self._secrets / mount["name"], path)
            else:
                copy = _open_copy(contents[path], root.with_name(mount["name"]))
                yield from bind(copy, path, "ro" if mount.get("readOnly") else "rw")
        for path in _python_folders():
            yield from bind(path, path)
        yield ["mount", "-o", "remount,ro", root]

    def __enter__(self):
        return self

    def update_secrets(self, objects):
        """As the kubelet does: each file is a link through `..data`, which is swapped at once."""
        for volume in self.template["spec"]["volumes"]:
            if items := volume.get("secret", {}).get("items"):
                folder = self._secrets / volume["name"]
                folder.mkdir(parents=True, exist_ok=True)
                version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
                version.chmod(0o755)
                for item in items:
                    text = _secret(objects, volume["secret"]["secretName"], item["key"])
                    (version / item["path"]).write_text(text)
                    with contextlib.suppress(FileExistsError):
                        (folder / item["path"]).symlink_to(f"..data/{item['path']}")
                (folder / "..data_tmp").symlink_to(version.name)
                (folder / "..data_tmp").replace(folder / "..data")

    def port(self, name_or_number):
        return self._ports[container_port(self.template, name_or_number)]

    def passes(self, probe):
        assert self.process.poll() is None, self.log
        call = self.container[probe]["httpGet"]
        url = f"{call.get('scheme', 'HTTP')}://127.0.0.1:{self.port(call['port'])}{call['path']}"
        with contextlib.suppress(httpx.TransportError):
            # The kubelet has no certificate of its own, and does not check the pod's.
            return httpx.get(url, timeout=PATIENCE, trust_env=False, verify=False).status_code < 400
        return False

    def wait_until_started(self, tls=None):
        """`tls` is the context for a client of a port that has TLS."""
        wait_until(lambda: self.passes("startupProbe"), "the startup probe")
        if "readinessProbe" in self.container:
            wait_until(lambda: self.passes("readinessProbe"), "the readiness probe")
        self.connect(self.container["startupProbe"]["httpGet"]["port"], tls)
        assert all(self.passes(key) for key in self.container if key.endswith("Probe"))
        sockets = [each for child in self.children() for each in child.net_connections("tcp")]
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}

    def connect(self, port, tls=None):
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port(port)}"
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE, trust_env=False, verify=tls or True
        )

    @property
    def first_process(self):
        (process,) = self.process.children()
        return process

    @property
    def complaints(self):
        """In a log that must be all JSON."""
        lines = map(json.loads, self.log.splitlines())
        return [line for line in lines if line["level"] != "INFO"]


def _value(variable, objects):
    if "value" in variable:
        return variable["value"]
    source = variable["valueFrom"]["secretKeyRef"]
    return _secret(objects, source["name"], source["key"])


def _secret(objects, name, key):
    secrets = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "Secret")}
    return base64.b64decode(secrets[name][key]).decode()


def write_certificate(folder, *names):
    """The files of a TLS Secret, as cert-manager writes them."""
    folder.mkdir()
    issued = authority().issue_cert("127.0.0.1", *names)
    issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    issued.private_key_pem.write_to_path(folder / "tls.key")
    authority().cert_pem.write_to_path(folder / "ca.crt")
    return folder


def _open_copy(source, copy):
    """Writable by anyone, so that only a mount can make it read-only."""
    shutil.copytree(source, copy)
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o777)
    return copy
