"""Fetching through the real `huggingface_hub`, from a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from preheat_model import hub as hub_module
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from tests.support.checkpoints import TINY

COMMIT = "1" * 40
WANTED = ["config.json", "chat_template.json", "additional_chat_templates/tool_use.jinja", "model.safetensors"]
FILES = dict.fromkeys([*WANTED, "model_fp8/model.safetensors", "onnx/config.json"], b"{}")
FILES["config.json"] = json.dumps(TINY | {"model_type": "llama"}).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.num_requests += 1
        if hub.is_silent:
            hub.closing.wait()
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
            self.answer(200, json.dumps(tree).encode())
        elif self.path.startswith("/api/models/"):
            self.answer(200, json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode())
        elif hub.is_gated:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            data = FILES[self.path.partition(f"{COMMIT}/")[2]]
            self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_silent = server.is_gated = False
        server.num_requests = 0
        server.closing = threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_silent_hub_is_asked_once_and_the_copy_on_disk_is_used(hub, monkeypatch, caplog):
    folder = Checkpoint.fetch("acme/tiny").folder
    assert {str(file.relative_to(folder)) for file in folder.rglob("*.*")} == set(WANTED)
    (folder / "chat_template.json").unlink()
    hub.is_silent = True
    hub.num_requests = 0
    monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS_WITH_COPY", 0.5)
    assert Checkpoint.fetch("acme/tiny").folder == folder
    assert hub.num_requests == 1
    assert "Using the copy of acme/tiny on disk" in caplog.text


def test_a_silent_hub_is_an_error_when_the_weights_are_not_on_disk(hub, monkeypatch):
    Checkpoint.fetch("acme/tiny", with_weights=False)
    hub.is_silent = True
    monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(hub_module, "_TIMEOUT_SECONDS_WITH_COPY", 0.1)
    with pytest.raises(LoadError, match=r"Cannot fetch acme/tiny .*timed out"):
        Checkpoint.fetch("acme/tiny")


def test_a_gated_model_says_to_ask_for_access(hub):
    hub.is_gated = True
    with pytest.raises(LoadError, match=r"Ask for access at https://huggingface\.co/acme/tiny"):
        Checkpoint.fetch("acme/tiny")
