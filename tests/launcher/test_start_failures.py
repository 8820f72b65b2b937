"""A start that fails because of a file, a folder or a disk names the true cause."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from plimsoll_launcher.hub import partial_downloads
from plimsoll_launcher.hub.model_files import TEXT_FILES
from plimsoll_launcher.hub.source import Source
from plimsoll_launcher.private_folder import private_folder
from plimsoll_proto.errors import StartError
from plimsoll_shard.service import _listen
from plimsoll_shard.weights.checkpoint import Checkpoint
from tests.support.hub import MODEL_ID, serve_hub
from tests.support.local_shard import shard_config
from tests.support.server import COMMAND, Server, clean_environment, wait_until

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
# Root may read any file, unless it gives up that right.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") * (os.geteuid() == 0)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def load(model_id):
    source = Source(str(model_id), None, None, None, False)
    folder = source.locate_config(*TEXT_FILES)
    source.download_weights(folder, False)
    return Checkpoint(folder, False)


def last_line(server):
    line = server.failure()
    assert "Traceback" not in server.log
    return line


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tokenizer.json", "generation_config.json", "chat_template.jinja"]
)
@pytest.mark.parametrize(
    ("replace_file", "complaint"),
    [
        (lambda path: path.write_text(LFS_POINTER), "is a Git LFS pointer"),
        (lambda path: path.symlink_to("../blobs/0"), "is a dangling link to ../blobs/0"),
        (lambda path: path.symlink_to(path), "cannot be read: Too many levels of symbolic links"),
        (lambda path: path.mkdir(), "is not a regular file"),
    ],
)
def test_something_else_in_place_of_a_file(model, name, replace_file, complaint):
    (model / name).unlink()
    replace_file(model / name)
    with pytest.raises(StartError, match=f"{name} {complaint}"):
        load(model)


def test_damaged_weights(model):
    file = model / "model.safetensors"
    whole = file.read_bytes()
    for content, complaint in {
        whole[:-1]: f"truncated: it has {len(whole) - 1:,} of its {len(whole):,} bytes",
        whole[:100]: "truncated after 100 bytes",
        b"": "truncated after 0 bytes",
        b"<!DOCTYPE html><title>Sign in</title>": "not a safetensors file",
        whole + b"\0": f"it has {len(whole) + 1:,} bytes, and its header accounts for",
        whole.replace(b'"shape"', b'"shape ', 1): "header is damaged",
        whole.replace(b'"shape"', b'"shapy"', 1): "header is damaged",
        whole.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'): "does not start where",
        whole.replace(b'"F32"', b'"F16"', 1): "does not match its shape and dtype",
    }.items():
        file.write_bytes(content)
        with pytest.raises(StartError, match=complaint):
            load(model)


def test_a_model_id_that_is_not_the_models_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("plimsoll_launcher.hub.source._MOUNT_SECONDS", 0)
    (tmp_path / "sha256-0").write_bytes(b"GGUF\3\0\0\0")
    (model / "model.gguf").touch()
    (tmp_path / "link").symlink_to("gone")
    for model_id, complaint in {
        "model/model.gguf": "a GGUF file",
        "harbour/model-GGUF/model.Q4_0.gguf": "a GGUF file",
        "sha256-0": "a GGUF file",
        "model/model.safetensors": "which is a file. Give a folder",
        "link": "a dangling link to gone",
        "~no-such-user/model": "no such folder",
        tmp_path: f"has no config.json. There is one in {model}",
    }.items():
        with pytest.raises(StartError, match=complaint):
            load(model_id)


def test_unreadable_weights(model):
    (model / "model.safetensors").chmod(0)
    line = last_line(Server(model, command=(*AS_A_USER, COMMAND, "serve")))
    assert f"model.safetensors cannot be read: Permission denied for user {os.geteuid()}" in line


def plan_failure(model_id, wrapper=AS_A_USER, **env):
    command = [*wrapper, COMMAND, "plan", "--model-id", model_id]
    env = clean_environment() | {key: str(value) for key, value in env.items()}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_folder_that_may_not_be_entered(model):
    model.chmod(0)
    try:
        for folder in model, model / "inner":
            assert f"The folder {folder} cannot be read: Permission denied" in plan_failure(folder)
    finally:
        model.chmod(0o700)


def with_small_disk(folder, options):
    """Words to put before a command, which then alone sees a file system of its own there."""
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o {options} none "$0" && exec "$@"'
    wrapper = "unshare", "--map-root-user", "--mount", "sh", "-c", script, folder
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespaces")
    return wrapper


def test_a_temporary_folder_that_fills_up(model):
    """It has room at first, and not for the tokenizer."""
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["long" * 50_000] = len(tokenizer["model"]["vocab"])
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with private_folder() as disk:  # pytest's paths are too long for sockets
        command = *with_small_disk(disk, "size=128k"), COMMAND, "serve"
        line = last_line(Server(model, command=command, env={"TMPDIR": disk}))
    assert f"The temporary folder {disk} is full: No space left on device" in line


def test_no_temporary_folder_at_all(tmp_path, monkeypatch):
    """Python falls back on /tmp, /var/tmp and the working folder, so all of them must fail."""
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("tempfile._candidate_tempdir_list", lambda: [str(tmp_path / "gone")])
    monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    with pytest.raises(StartError, match="gone cannot be written to: No such"), private_folder():
        pass


def test_a_socket_that_cannot_be_made(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").write_text("kept")
    for name, complaint in {
        "gone/shard": "its folder does not exist",
        "taken": "another file has that name",
        "s" * 108: "path too long",
    }.items():
        config = replace(shard_config(tiny_model), socket=Path(name))
        with pytest.raises(StartError, match=f"{complaint}. See --shard-uds-path"):
            _listen(grpc.server(None), config)
    assert (tmp_path / "taken").read_text() == "kept"


@pytest.fixture
def hub(tiny_model, tmp_path):
    with serve_hub(main=tiny_model) as hub:
        hub.cache = tmp_path / "cache"
        hub.env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        yield hub


def test_a_cache_that_is_full(hub):
    command = *with_small_disk(hub.cache, "size=128k"), COMMAND, "serve"
    line = last_line(Server(MODEL_ID, command=command, env=hub.env))
    assert f"the cache {hub.cache} is full: No space left on device" in line


def test_a_cache_that_is_read_only_or_closed(hub):
    line = plan_failure(MODEL_ID, with_small_disk(hub.cache, "ro"), **hub.env)
    assert f"the cache {hub.cache} cannot be used: Read-only file system" in line
    hub.cache.chmod(0)
    line = plan_failure(MODEL_ID, **hub.env | {"HF_HUB_OFFLINE": 1})
    hub.cache.chmod(0o700)
    assert f"{hub.cache} cannot be read: Permission denied" in line


def partial_files(hub):
    return list(hub.cache.glob("*/blobs/*.incomplete"))


def wait_for_weights_to_start(hub):
    wait_until(hub.is_stalled.is_set, "the download of the weights")
    return wait_until(lambda: partial_files(hub))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_during_a_download_leaves_no_partial_file(hub, number):
    hub.stalling.add("model.safetensors")
    server = Server(MODEL_ID, env=hub.env)
    try:
        wait_for_weights_to_start(hub)
        server.process.send_signal(number)
        server.process.wait()
    finally:
        server.close()
    assert not partial_files(hub)


DOWNLOAD = f"import huggingface_hub as h; h.hf_hub_download({MODEL_ID!r}, 'model.safetensors')"


def test_the_next_start_removes_a_killed_downloads_file_and_not_a_live_ones(hub, monkeypatch):
    hub.stalling.add("model.safetensors")
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], env=os.environ | hub.env) as other:
        try:
            (partial,) = wait_for_weights_to_start(hub)
            partial_downloads.remove_abandoned(hub.cache)
            assert partial.exists()
        finally:
            other.kill()
    resumable = partial.with_name("0123456789abcdef.incomplete")  # an older version's
    resumable.touch()

    # On a network file system, the lock's holder may be on another machine.
    monkeypatch.setattr(partial_downloads, "_file_system", lambda _: "lustre")
    partial_downloads.remove_abandoned(hub.cache)
    assert partial.exists()

    plan = [COMMAND, "plan", "--model-id", MODEL_ID]
    subprocess.run(plan, env=clean_environment() | hub.env, check=True, capture_output=True)
    assert partial_files(hub) == [resumable]
