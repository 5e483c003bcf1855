"""The disk tier and pins through real kills and restarts."""

import json
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer, answer, cached, environment, user, wait_for

TEXT = " ".join(f"Shelf {number} holds {number * 3} books." for number in range(25))
SCORED = {"logprobs": True, "top_logprobs": 3}
PINNED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def tier_tokens(live):
    return {name: tier["tokens"] for name, tier in live.http.get("/v1/cache").json()["tiers"].items()}


def wait_until_stored(live, reply):
    wait_for(lambda: tier_tokens(live)["disk"] >= reply.usage.total_tokens - 1)


def page_files(folder):
    return sorted((folder / "cache/pages").iterdir())


def operator(*arguments):
    command = [sys.executable, "-m", "preheat", "cache", *map(str, arguments)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_a_kill_loses_nothing_and_other_weights_hit_nothing(smol_folder, tmp_path):
    model, data = tmp_path / "model", tmp_path / "data"
    shutil.copytree(smol_folder, model)
    original = load_file(model / "model.safetensors")

    with LiveServer(model, "--data-dir", data, PYTHONHASHSEED="1") as live:
        assert f"stored in {data}/cache; --cache-disk 0 stops that" in live.log
        cold = live.ask(TEXT, **SCORED)
        wait_until_stored(live, cold)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [data, *data.rglob("*")]} == {0o700, 0o600}

    save_file(original | {"model.norm.weight": original["model.norm.weight"] * 2}, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(model / "model.safetensors")
    with LiveServer(model, "--data-dir", data) as live:
        other = live.ask(TEXT)
        assert (cached(other), other.cache_report["miss"]) == (0, None)
        live.stop()

    shutil.copyfile(smol_folder / "model.safetensors", model / "model.safetensors")
    with LiveServer(model, "--data-dir", data, "--threads", 1, PYTHONHASHSEED="2") as live:
        warm = live.ask(TEXT, **SCORED)
        assert warm.cache_report == {
            "tiers": {"device": 0, "ram": 0, "disk": cold.usage.prompt_tokens - 1},
            "miss": None,
        }
        assert answer(warm) == answer(cold)
        assert cached(live.ask(TEXT, cache_salt="another customer")) == 0


@pytest.mark.slow
def test_a_pin_keeps_its_price_when_its_kv_is_damaged(tmp_path):
    with LiveServer(SMOL, "--data-dir", tmp_path) as live:
        cold = live.ask(TEXT, **SCORED, **PINNED)
        pinned = cold.usage.prompt_tokens_details.cache_write_tokens
        live.stop()  # at once, so the pages are written on the way out
    (tenant,) = json.loads(operator("--data-dir", tmp_path, "--json"))["tenants"]
    assert (tenant["pins"], tenant["tokens"] >= cold.usage.total_tokens - 1, tenant["pinned_tokens"] >= pinned) == (
        1,
        True,
        True,
    )
    for index, file in enumerate(page_files(tmp_path)):
        data = file.read_bytes()
        file.write_bytes(data[:1000] if index % 2 else data[:-9] + bytes([data[-9] ^ 4]) + data[-8:])

    with LiveServer(SMOL, "--data-dir", tmp_path) as live:
        again = live.ask(TEXT, **SCORED)
        assert (cached(again), answer(again), again.cache_report["miss"]["reason"]) == (0, answer(cold), "evicted")
        assert "it is damaged" in live.log
        assert again.usage.cost_details["pin_credit"] == pinned * 900_000 / 10**12
        plain = again.usage.prompt_tokens - pinned
        assert (
            again.usage.cost == (pinned * 100_000 + plain * 10**6 + again.usage.completion_tokens * 5 * 10**6) / 10**12
        )

        wait_until_stored(live, again)
        assert live.http.delete("/v1/cache").json()["deleted"]
        assert (set(tier_tokens(live).values()), live.http.get("/v1/cache").json()["pins"]) == ({0}, [])
        assert page_files(tmp_path) == []


@pytest.mark.slow
def test_a_pin_on_a_receipt_survives_a_kill_and_the_operator_can_erase_it(tmp_path):
    arguments = (SMOL, "--data-dir", tmp_path, "--cache-disk", 0, "--cache-device", "16MiB")
    with LiveServer(*arguments) as live:
        assert "kept in memory only" in live.log
        refused = live.ask(TEXT * 2, max_tokens=0, **PINNED)
        assert (refused.cache_report["pins"][0]["status"], refused.usage.cost_details["cache_write"]) == ("no_room", 0)
        (pin,) = live.ask("Keep this.", max_tokens=0, **PINNED).cache_report["pins"]
    assert not (tmp_path / "cache").exists()
    with LiveServer(*arguments) as live:
        assert [listed["tokens"] for listed in live.http.get("/v1/cache").json()["pins"]] == [pin["tokens"]]
        assert "(default)" in operator("--data-dir", tmp_path)
        operator("clear", "--data-dir", tmp_path)
        assert live.http.get("/v1/cache").json()["pins"] == []


@pytest.mark.slow
def test_two_servers_fill_every_tier_and_every_chat_resumes_as_if_cold(server, tmp_path):
    def chat(index):
        return user(f"The password of room {index} is {index * 7919}. {TEXT[:200]} What is the password?")

    arguments = (
        SMOL,
        "--data-dir",
        tmp_path,
        "--cache-device",
        "8MiB",
        "--cache-ram",
        "16MiB",
        "--cache-disk",
        "24MiB",
    )
    with LiveServer(*arguments) as one, LiveServer(*arguments, "--threads", 1) as two, ThreadPoolExecutor(2) as pool:
        expected = [answer(server.ask(chat(index), cache_salt=f"cold {index}", **SCORED)) for index in range(12)]
        # Six chats outgrow the device and RAM, and fit on the disk.
        first = [one.ask(chat(index), **SCORED) for index in [*range(6), 5, 4, 3, 2, 1, 0]]
        assert all(sum(reply.cache_report["tiers"][tier] for reply in first) for tier in ("device", "ram", "disk"))
        others = pool.map(lambda index: two.ask(chat(index), **SCORED), range(11, -1, -2))
        later = [one.ask(chat(index), **SCORED) for index in [*range(6, 12), *range(6)]]
        assert list(map(answer, first[6:] + later)) == expected[5::-1] + expected[6:] + expected[:6]
        assert list(map(answer, others)) == expected[::-2]
        assert "evicted" in {reply.cache_report["miss"]["reason"] for reply in later if reply.cache_report["miss"]}
        one.stop()
        two.stop()
        assert "Traceback" not in one.log + two.log
        assert "failed" not in one.log + two.log
    assert sum(file.stat().st_size for file in page_files(tmp_path)) <= 24 << 20


@pytest.mark.slow
def test_expiry_is_reported(tmp_path):
    with LiveServer(SMOL, "--cache-days", 1 / 86_400) as live:
        body = {"messages": user(TEXT), "max_tokens": 0}
        live.ask(TEXT, max_tokens=0)
        wait_for(lambda: live.http.post("/v1/quote", json=body).json()["cache_report"]["miss"])
        reply = live.ask(TEXT, max_tokens=0)
        miss = reply.cache_report["miss"]
        assert (cached(reply), miss["reason"], miss["tokens_lost"]) == (0, "expired", reply.usage.prompt_tokens - 1)


@pytest.mark.slow
def test_a_stored_page_holds_nothing_of_the_pages_last_user(tmp_path):
    with LiveServer(SMOL, "--data-dir", tmp_path, "--cache-device", "2MiB") as live:
        live.ask("word " * 40, max_tokens=0, cache_salt="a")
        live.http.delete("/v1/cache")
        length = live.ask("Hi there you", max_tokens=0).usage.prompt_tokens
        live.stop()
    filled = sum(len(data) - data.count(0) for data in (file.read_bytes()[32:] for file in page_files(tmp_path)))
    assert length % 16
    assert length - 0.5 < filled / 23_040 <= length


@pytest.mark.slow
def test_erasing_reaches_the_disk_even_when_that_tier_is_off(tmp_path):
    with LiveServer(SMOL, "--data-dir", tmp_path) as live:
        wait_until_stored(live, live.ask(TEXT))
    with LiveServer(SMOL, "--data-dir", tmp_path, "--cache-disk", 0) as live:
        assert live.http.delete("/v1/cache").json()["deleted"]
    assert page_files(tmp_path) == []
