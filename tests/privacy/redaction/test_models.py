"""Fetching, through the real hub client, from a hub on this machine."""

import hashlib
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from covey.core.errors import RefusedError
from covey.privacy.redaction import install
from covey.privacy.redaction.models import MissingModelError, RedactionModel, fetch, models_folder

WEIGHTS, REVISION = b"weights", "a" * 40
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
MODEL = RedactionModel(
    name="small",
    repository="makers/small",
    revision=REVISION,
    files={"weights.bin": SHA256},
    prepare=lambda files, folder: shutil.copyfile(files["weights.bin"], folder / "model.onnx"),
    main="model.onnx",
)
ABSENT = replace(MODEL, name="absent", repository="makers/absent")


@pytest.fixture
def requests(tmp_path, monkeypatch):
    from huggingface_hub import constants

    paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            known = self.path == f"/makers/small/resolve/{REVISION}/weights.bin"
            self.send_response(200 if known else 404)
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", SHA256)
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield paths
        server.shutdown()


def test_a_model_is_fetched_once_at_its_pinned_revision(tmp_path, requests):
    installed = fetch(MODEL, tmp_path / "models")
    assert ((installed.folder / "model.onnx").read_bytes(), installed.sha256) == (WEIGHTS, SHA256)
    assert set(requests) == {f"/makers/small/resolve/{REVISION}/weights.bin"}
    requests.clear()
    shutil.rmtree(tmp_path / "cache")
    assert (fetch(MODEL, tmp_path / "models"), requests) == (installed, [])


def test_a_file_with_another_checksum_is_refused_even_for_an_optional_model(
    tmp_path, requests, monkeypatch
):
    monkeypatch.setattr(install, "REQUIRED", ())
    monkeypatch.setattr(install, "OPTIONAL", [replace(MODEL, files={"weights.bin": "0" * 64})])
    with pytest.raises(RefusedError, match=f"its SHA-256 is {SHA256}"):
        install.fetch_all(tmp_path / "models")
    assert not (tmp_path / "models").exists()


def test_a_failed_conversion_leaves_no_folder(tmp_path, requests):
    def fail(files, folder):
        (folder / "model.onnx").touch()
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fetch(replace(MODEL, prepare=fail), tmp_path / "models")
    assert not any((tmp_path / "models").iterdir())


def test_only_an_optional_model_may_be_out_of_reach(tmp_path, requests, monkeypatch):
    monkeypatch.setattr(install, "REQUIRED", [MODEL])
    monkeypatch.setattr(install, "OPTIONAL", [ABSENT])
    installed, (warning,) = install.fetch_all(tmp_path / "models")
    assert [model.name for model in installed] == ["small"]
    assert str(tmp_path / "models" / "absent" / "model.onnx") in warning
    monkeypatch.setattr(install, "REQUIRED", [ABSENT])
    with pytest.raises(MissingModelError, match="makers/absent"):
        install.fetch_all(tmp_path / "models")


def test_a_named_folder_comes_before_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_MODELS", str(tmp_path / "shared"))
    assert (models_folder(), models_folder(tmp_path)) == (tmp_path / "shared", tmp_path)
