"""Settings, keys, and the one line that a failed start prints."""

import json
import re
import socket
import stat
import subprocess

import openai
import pytest

from preheat.errors import SettingsError
from preheat.startup.settings import load_settings
from tests.support.checkpoints import SMOL
from tests.support.live import COMMAND, LiveServer, environment


def complaint(*arguments, **variables):
    command = [*COMMAND, "--port", "0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables), timeout=120)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    line = done.stderr.splitlines()[-1]
    assert line.startswith("preheat: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "Set --api-key, or pass --allow-no-key"),
        (["--max-context", "9000"], "at most 8192 tokens"),
        (["--cache-device", "900TiB"], "Too little memory on cpu for --cache-device"),
        (["--cache-device", "1KiB"], "--cache-device is too small"),
        (["--cache-device", "lots"], "--cache-device: "),
        (["--device", "abacus"], "Cannot use the device abacus"),
        (["--template-kwargs", "{no}"], "--template-kwargs: is not valid JSON"),
        (["--chat-template", "missing.jinja"], "Cannot read missing.jinja"),
    ],
)
def test_bad_settings(smol_folder, arguments, message):
    assert message in complaint(smol_folder, "--device", "cpu", *arguments)


def test_a_busy_port(smol_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in complaint(smol_folder, "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_models_that_cannot_be_loaded(tmp_path):
    assert "Cannot fetch example/missing" in complaint("example/missing", HF_HUB_OFFLINE="1")
    assert "no such folder" in complaint(tmp_path / "missing")
    assert "config.json" in complaint(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    assert "GPT2LMHeadModel is not supported" in complaint(tmp_path)


def test_flags_outrank_variables_which_outrank_the_file(tmp_path, monkeypatch):
    file = tmp_path / "preheat.toml"
    lines = ["port = 1", "threads = 1", 'cache-device = "2GiB"', "[template_kwargs]", "enable_thinking = false"]
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    for name, value in {"PORT": "2", "THREADS": "2", "CONFIG": str(file), "API_KEY": ""}.items():
        monkeypatch.setenv(f"PREHEAT_{name}", value)
    settings = load_settings({"port": "3"})
    assert (settings.port, settings.threads, settings.cache_device, settings.api_key) == (3, 2, 2 << 30, None)
    assert settings.template_kwargs == {"enable_thinking": False}
    file.write_text("prot = 1")
    with pytest.raises(SettingsError, match=r"prot in .*preheat\.toml: there is no such setting"):
        load_settings({})


@pytest.mark.slow
def test_a_key_guards_everything_but_health():
    with LiveServer(SMOL, "--api-key", "s3cret", "--random-weights", "--plain-torch", api_key="s3cret") as live:
        assert live.ask("Hi", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError) as caught:
            live.client.with_options(api_key="s3cre").models.list()
        assert caught.value.code == "invalid_api_key"
        assert [live.http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert live.http.get("/metrics", headers={"x-api-key": "s3cret"}).status_code == 200
        assert live.http.get("/metrics", headers={"authorization": b"Bearer \xff"}).status_code == 401
        assert "s3cret" not in live.log
        assert "RANDOM weights" in live.log


@pytest.mark.slow
def test_a_generated_key_is_shown_once_and_kept_hashed(tmp_path):
    arguments = (SMOL, "--generate-api-key", "--data-dir", tmp_path / "data")
    with LiveServer(*arguments) as first:
        key = re.search(r"ph-\S+", first.log)[0]
    file = tmp_path / "data/api-key.sha256"
    assert key not in file.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    with LiveServer(*arguments, api_key=key) as second:
        assert key not in second.log
        assert second.client.models.list().data
        assert second.http.get("/v1/models").status_code == 401
