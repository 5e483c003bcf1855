"""Where the data folder is, and what becomes of it across backups, signals and restarts."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from preheat.cli.main import app
from preheat.errors import SettingsError
from preheat.startup.settings import load_settings
from tests.support.live import LiveServer, user, wait_for
from tests.support.storage import Store

FROZEN_CACHE = Path(__file__).parents[1] / "formats/version_2/cache"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.slow
def test_a_live_server_is_backed_up_and_restored_with_no_disk_tier(tiny_folder, tmp_path):
    store = Store(tmp_path / "data")
    key = store.add_key("app")
    pages = store.data_dir / "cache/pages"
    with LiveServer(tiny_folder, *store.flags, api_key=key) as live:
        reply = live.ask("A prompt that stays on disk.")
        store.run("keys", "create", "later")
        plain_copy = Store(tmp_path)
        shutil.copy(store.database.file, plain_copy.data_dir)
        assert "Keys: 2. Pins: 0. Ledger rows: 1." in store.run("backup", tmp_path / "backup")
        wait_for(lambda: any(pages.iterdir()))
        live.stop()
    assert [row["request"] for row in plain_copy.usage("request")] == [reply.id]
    assert len(json.loads(run("keys", "list", "--json", *plain_copy.flags).stdout)) == 2

    restored = Store(tmp_path / "restored")
    assert run("restore", tmp_path / "backup", *restored.flags).exit_code == 0
    shutil.copytree(store.data_dir / "cache", restored.data_dir / "cache")
    with LiveServer(tiny_folder, *restored.flags, "--cache-disk", 0, api_key=key) as live:
        assert live.http.get("/v1/models").status_code == 401
        assert live.http.get("/v1/usage", headers={"x-api-key": key}).json()["total"]["cost"] == reply.usage.cost
        assert "memory only" not in live.log
        assert f"preheat cache clear --data-dir {restored.data_dir}" in live.log


def test_a_hang_up_reloads_the_prices_and_cuts_no_stream(tiny_folder, tmp_path):
    store = Store(tmp_path / "data")
    prices = tmp_path / "prices.toml"
    prices.write_text("input = 1\noutput = 1")
    with LiveServer(tiny_folder, *store.flags, "--prices", prices, "--cache-disk", 0) as live:
        assert "kept in memory only" in live.log
        options = {"max_tokens": 20, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        live.worker.suspend()  # so that the stream is certain to be open
        stream = live.client.chat.completions.create(model="any", messages=user("Hi"), stream=True, **options)
        prices.write_text("input = 2\noutput = 2")
        live.process.send_signal(signal.SIGHUP)
        live.worker.send_signal(signal.SIGHUP)  # A terminal that closes signals both.
        wait_for(lambda: "Reloaded the prices" in live.log)
        live.worker.resume()
        *_, last = stream
        assert (last.usage.completion_tokens, last.usage.cost) == (20, last.usage.total_tokens / 1e6)

        prices.write_text("input = ")
        live.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "The prices stay as they were" in live.log)
        usage = live.ask("Hi", cache_salt="new").usage
        assert usage.cost == 2 * usage.total_tokens / 1e6
        assert sorted(row["output_price"] for row in store.usage("request")) == [10**6, 2 * 10**6]
        assert live.metric("worker_restarts_total") == 0


def test_paths_in_a_config_file_are_relative_to_it(tmp_path, monkeypatch):
    home = tmp_path / "etc"
    (home / "models/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    paths = {"data_dir": "data", "chat_template": "chat.jinja", "prices": "prices.toml", "model": "models/small"}
    (home / "preheat.toml").write_text("".join(f'{name} = "{path}"\n' for name, path in paths.items()))
    settings = load_settings({"config": "etc/preheat.toml"})
    for name, path in paths.items():
        assert str(getattr(settings, name)) == str(home / path)
    assert load_settings({"config": "etc/preheat.toml", "data_dir": "mine"}).data_dir.absolute() == tmp_path / "mine"

    Store(tmp_path / "data").add_key("app")
    with pytest.raises(SettingsError, match="holds a database"):
        load_settings({"config": "etc/preheat.toml"})

    (home / "preheat.toml").write_text('model = "Qwen/Qwen3-8B"\nprices = "OpenAI"\ndata_dir = "~/data"')
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = load_settings({"config": "etc/preheat.toml"})
    assert (settings.model, settings.prices, settings.data_dir) == ("Qwen/Qwen3-8B", "OpenAI", tmp_path / "data")


@pytest.mark.parametrize(
    "command",
    ["usage", "usage --csv", "keys list", "keys revoke a", "keys update a --rpm 1", "cache", "cache clear", "backup b"],
)
def test_commands_that_read_or_erase_refuse_a_missing_folder(tmp_path, command):
    result = run(*command.split(), "--data-dir", tmp_path / "typo")
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"There is no data folder {tmp_path / 'typo'}" in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"), [({"data_dir": ""}, "--data-dir: is empty"), ({"cache_disk": "0.5"}, "as in 20GiB")]
)
def test_values_that_would_silently_mean_something_else(flags, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(flags)


def test_prompts_of_an_earlier_run_expire_under_a_server_with_no_disk_tier(tiny_folder, tmp_path):
    shutil.copytree(FROZEN_CACHE, tmp_path / "cache")

    def update_pages(change):
        with closing(sqlite3.connect(tmp_path / "cache/catalog.sqlite")) as catalog, catalog:
            catalog.execute(f"UPDATE pages SET {change}")

    def count_pages():
        return len(list((tmp_path / "cache/pages").iterdir()))

    update_pages("used_at = 0")
    update_pages("pinned_until = 0 WHERE depth = 3")
    with LiveServer(tiny_folder, "--data-dir", tmp_path, "--cache-disk", 0, "--cache-days", 0.001) as live:
        assert count_pages() == 2
        assert "earlier ones stay in" in live.log
        update_pages("pinned_until = 0")
        wait_for(lambda: count_pages() == 0, 30)
