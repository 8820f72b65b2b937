"""A model in Cloud Storage."""

import shutil

import pytest

from plimsoll_launcher.hub.model_files import TEXT_FILES
from plimsoll_launcher.hub.source import Source
from plimsoll_proto.errors import StartError
from tests.support.bucket import serve_bucket

WEIGHTS = "model.safetensors"


@pytest.fixture
def bucket(tiny_model, tmp_path, monkeypatch):
    with serve_bucket(shutil.copytree(tiny_model, tmp_path / "model")) as bucket:
        for key, value in bucket.environment.items():
            monkeypatch.setenv(key, value)
        yield bucket


@pytest.fixture
def fetch(tmp_path):
    def fetch(url):
        source = Source(url, None, tmp_path / "cache", None, trusts_remote_code=False)
        folder = source.locate_config(*TEXT_FILES)
        source.download_weights(folder, allows_pickles=False)
        return folder

    return fetch


def test_what_is_needed_is_downloaded_once_and_again_after_a_new_upload(bucket, fetch):
    for name in "optimizer.pt", "modeling.py":
        (bucket.folder / name).write_text("unneeded")
    folder = fetch(bucket.url)
    assert (folder / WEIGHTS).read_bytes() == (bucket.folder / WEIGHTS).read_bytes()
    assert not {"optimizer.pt", "modeling.py"} & set(bucket.downloads)
    bucket.downloads.clear()
    assert (fetch(bucket.url), bucket.downloads) == (folder, [])
    other = (bucket.folder / WEIGHTS).read_bytes()[:-4] + b"abcd"
    (bucket.folder / WEIGHTS).write_bytes(other)
    assert (fetch(bucket.url) / WEIGHTS).read_bytes() == other


def test_a_failed_download_leaves_no_file_and_the_next_one_fetches_only_the_rest(
    bucket, fetch, tmp_path
):
    bucket.failing.add(WEIGHTS)
    with pytest.raises(StartError, match=f"could not be downloaded: .*{WEIGHTS}"):
        fetch(bucket.url)
    assert not [*tmp_path.glob(f"cache/**/{WEIGHTS}"), *tmp_path.glob("cache/**/*.incomplete")]
    bucket.failing.clear()
    bucket.downloads.clear()
    fetch(bucket.url)
    assert bucket.downloads == [WEIGHTS]


def test_a_wrong_path_a_refusal_and_another_kind_of_bucket_are_explained(
    bucket, fetch, monkeypatch
):
    with pytest.raises(StartError, match="There are no files under 'gs://bucket/other'"):
        fetch("gs://bucket/other")
    with pytest.raises(StartError, match="the only buckets that Plimsoll reads are gs://"):
        fetch("s3://bucket/model")
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "expired")
    with pytest.raises(StartError, match=r"could not be downloaded: .*AccessDenied"):
        fetch(bucket.url)
