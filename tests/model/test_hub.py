"""Fetching through the real `huggingface_hub`, from a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest

from preheat_model import hub as hub_module
from preheat_model.checkpoint import Checkpoint
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from tests.gguf.samples import SPLIT, file_of
from tests.support.checkpoints import TINY

COMMIT = "1" * 40
WANTED = ["config.json", "chat_template.json", "additional_chat_templates/tool_use.jinja", "model.safetensors"]
FILES = dict.fromkeys([*WANTED, "model_fp8/model.safetensors", "onnx/config.json"], b"{}")
FILES["config.json"] = json.dumps(TINY | {"model_type": "llama"}).encode()
PARTS = {f"model-Q4_K_M/{file.name}": file.read_bytes() for file in sorted(SPLIT.parent.glob("llama-Q4_K_M-*.gguf"))}
GGUF_FILES = PARTS | {"tiny-BF16.gguf": file_of("llama3").read_bytes(), "mmproj-BF16.gguf": b"", "README.md": b""}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.num_requests += 1
        files = hub.files
        if hub.is_silent:
            hub.closing.wait()
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif self.path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif hub.is_gated:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            name = unquote(self.path.partition(f"{COMMIT}/")[2])
            hub.fetched.add(name)
            data = files[name]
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
        server.files = FILES
        server.fetched = set()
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
        monkeypatch.setattr(hub_module, "cache_folder", lambda: tmp_path / "ours")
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


def test_a_tag_downloads_only_its_own_files_which_then_serve_offline(hub, monkeypatch):
    hub.files = GGUF_FILES
    headers = []
    checkpoint = Checkpoint.fetch("acme/tiny:q4_k_m", before_download=headers.append)
    assert [file.read_bytes() for file in checkpoint.weight_files()] == list(PARTS.values())
    assert hub.fetched == set(PARTS)
    assert Checkpoint.fetch("acme/tiny:Q4_K_M", before_download=headers.append) == checkpoint
    (header,) = headers
    assert read_spec(header.read_json("config.json")) == read_spec(checkpoint.read_json("config.json"))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.fetch("acme/tiny:Q4_K_M") == checkpoint
    with pytest.raises(LoadError, match="Cannot fetch acme/tiny"):
        Checkpoint.fetch("acme/tiny:BF16")


def test_without_weights_only_the_header_is_kept(hub, monkeypatch, tmp_path):
    hub.files = GGUF_FILES
    monkeypatch.setattr(hub_module, "_FIRST_HEADER_BYTES", 1024)
    checkpoint = Checkpoint.fetch("acme/tiny:BF16", with_weights=False)
    assert checkpoint.read_text("tokenizer.json") == Checkpoint.fetch(str(file_of("llama3"))).read_text(
        "tokenizer.json"
    )
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= 16384

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.fetch_any("acme/tiny:BF16") == checkpoint
    with pytest.raises(LoadError, match="Cannot fetch acme/tiny"):
        Checkpoint.fetch("acme/tiny:BF16")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/tiny", "Name one, as in acme/tiny:Q4_K_M. It has: BF16, Q2_K, Q4_K_M, Q8_0."),
        ("acme/tiny:Q5_0", "no GGUF file for Q5_0. It has: BF16, Q2_K, Q4_K_M, Q8_0."),
        ("acme/tiny:Q8_0", "lacks tiny-Q8_0-00002-of-00002.gguf"),
        ("acme/tiny:Q2_K", "The architecture 'mamba' is not supported"),
    ],
)
def test_a_gguf_model_that_cannot_be_served_is_refused_before_its_download(hub, tmp_path, model, message):
    other = GGUF_FILES["tiny-BF16.gguf"].replace(b"llama", b"mamba")
    hub.files = GGUF_FILES | {"tiny-Q8_0-00001-of-00002.gguf": b"", "tiny-Q2_K.gguf": other}
    with pytest.raises(LoadError, match=message):
        Checkpoint.fetch(model)
    assert not list(tmp_path.glob("models--*/blobs/*"))


def test_a_gated_gguf_model_says_to_ask_for_access(hub):
    hub.files = GGUF_FILES
    hub.is_gated = True
    with pytest.raises(LoadError, match="Ask for access"):
        Checkpoint.fetch("acme/tiny:BF16")
