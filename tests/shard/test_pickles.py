"""Reading parts of the tensors in a `torch.save` file. test_llama.py serves a model from one."""

import zipfile
from collections import OrderedDict

import pytest
import torch

from plimsoll_proto.errors import StartError
from plimsoll_shard.weights.stored import list_tensors


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    shared, labelled = torch.randn(6, 7), torch.randn(3)
    labelled.note = "an attribute", torch.ones(2)
    return OrderedDict(
        # More than ten storages, so that their order as text differs from their order as numbers.
        **torch.nn.Sequential(*(torch.nn.Linear(3, 2) for _ in range(6))).state_dict(),
        whole=shared,
        tied=shared,
        view=shared[2:, 1:].T,
        parameter=torch.nn.Parameter(torch.randn(5).bfloat16()),
        labelled=labelled,
        scalar=torch.tensor(7),
        empty=torch.empty(0, 4),
    )


def check_contents(path, tensors):
    stored = list_tensors(path)
    assert list(stored) == list(tensors)
    for name, tensor in tensors.items():
        assert torch.equal(stored[name][...], tensor), name
    assert torch.equal(stored["view"][1:3, 2:], tensors["view"][1:3, 2:])


def rewrite(source, target, edit=lambda name, data: (name, data), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(*edit(name, old.read(name)))


def test_every_kind_of_tensor(tensors, tmp_path):
    torch.save(tensors, tmp_path / "model.bin")
    check_contents(tmp_path / "model.bin", tensors)


def test_a_modules_state_dict_with_its_metadata(tmp_path):
    module = torch.nn.Linear(3, 2)
    torch.save(module.state_dict(), tmp_path / "model.bin")
    assert torch.equal(list_tensors(tmp_path / "model.bin")["bias"][...], module.bias)


def test_an_archive_that_was_repacked_in_another_order(tensors, tmp_path):
    torch.save(tensors, tmp_path / "source.bin")
    rewrite(tmp_path / "source.bin", tmp_path / "model.bin")
    check_contents(tmp_path / "model.bin", tensors)


def test_a_compressed_archive_is_refused(tensors, tmp_path):
    torch.save(tensors, tmp_path / "source.bin")
    rewrite(tmp_path / "source.bin", tmp_path / "model.bin", compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(StartError, match="was compressed after torch saved it"):
        list_tensors(tmp_path / "model.bin")


def test_a_missing_storage_is_refused(tensors, tmp_path):
    def lose_one(name, data):
        return name.replace("data/3", "other"), data

    torch.save(tensors, tmp_path / "source.bin")
    rewrite(tmp_path / "source.bin", tmp_path / "model.bin", lose_one)
    with pytest.raises(StartError, match=r"cannot be read.*Download it again"):
        list_tensors(tmp_path / "model.bin")


def test_a_tensor_that_was_saved_without_its_values_is_refused(tmp_path):
    torch.save({"weight": torch.empty(3, device="meta")}, tmp_path / "model.bin")
    with pytest.raises(StartError, match=r"cannot be read.*Download it again"):
        list_tensors(tmp_path / "model.bin")
