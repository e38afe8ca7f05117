"""Downloads from a mock server on loopback, which serves as both the Hugging Face Hub and torchvision's host."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants

from rcnn.errors import RcnnError
from rcnn.models.backbones import download
from rcnn.models.backbones.pretrained import load_trunk

BACKBONE = "test_resnet.r160_in1k"


class MockHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_paths.append(self.path)
        if self.server.failure == "no response":
            self.server.is_closed.wait()
            return
        self.send_response(503 if self.server.failure == "unavailable" else 200)
        self.send_header("Content-Length", str(len(self.server.body)))
        self.send_header("ETag", f'"{hashlib.sha256(self.server.body).hexdigest()}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.server.failure is None:
            self.wfile.write(self.server.body)
        elif self.server.failure == "corrupted":
            self.wfile.write(self.server.body[::-1])
        elif self.server.failure == "stalled":
            self.server.is_closed.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHandler)
    server.body, server.failure, server.request_paths, server.is_closed = b"weights", None, [], threading.Event()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.weights_url = f"{endpoint}/network-{hashlib.sha256(server.body).hexdigest()[:8]}.pth"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.is_closed.set()
    server.shutdown()
    server.server_close()


def set_failure(server, failure, monkeypatch):
    server.failure = failure
    if failure == "refused":
        server.shutdown()
        server.server_close()
    elif failure == "stalled":
        monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.2)
    elif failure in ("no response", "no name resolution"):
        monkeypatch.setattr(download, "CONNECT_TIMEOUT_SECONDS", 0.2)
    if failure == "no name resolution":
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: server.is_closed.wait() and [])


def test_cached_hub_weights_are_loaded_without_a_request(server):
    state_dict = timm.create_model(BACKBONE).state_dict()
    server.body = safetensors.torch.save(state_dict)
    downloaded = load_trunk(BACKBONE, pretrained=True)
    server.request_paths.clear()
    cached = load_trunk(BACKBONE, pretrained=True)
    assert server.request_paths == []
    for trunk in (downloaded, cached):
        assert all(torch.equal(value, state_dict[name]) for name, value in trunk.network.state_dict().items())


@pytest.mark.parametrize("failure", ["refused", "no response", "no name resolution", "unavailable"])
def test_hub_failure_is_reported_in_one_line_without_retries(server, monkeypatch, capfd, failure):
    set_failure(server, failure, monkeypatch)
    with pytest.raises(RcnnError, match=rf"^backbone {BACKBONE}: .*could not be downloaded.*pretrained=false\.$"):
        load_trunk(BACKBONE, pretrained=True)
    assert len(server.request_paths) <= 1
    assert capfd.readouterr() == ("", "")


def test_url_is_downloaded_once_into_the_cache_of_torch(server, monkeypatch):
    for _ in range(2):
        assert download.download_url_weights(server.weights_url, "model test").read_bytes() == b"weights"
    monkeypatch.setattr(torch, "load", lambda path, **_: path)
    assert torch.hub.load_state_dict_from_url(server.weights_url) == str(
        download.get_url_cache_path(server.weights_url)
    )
    assert len(server.request_paths) == 1


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("refused", "refused"),
        ("no response", "no response"),
        ("no name resolution", "no response"),
        ("unavailable", "Unavailable"),
        ("stalled", "timed out"),
        ("truncated", "7 bytes missing"),
        ("corrupted", "checksum mismatch"),
    ],
)
def test_url_failure_is_reported_in_one_line_and_leaves_no_file(server, monkeypatch, tmp_path, failure, cause):
    set_failure(server, failure, monkeypatch)
    with pytest.raises(RcnnError, match=rf"^model test: .*could not be downloaded.*{cause}.*save a copy as .*\.pth\.$"):
        download.download_url_weights(server.weights_url, "model test")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
