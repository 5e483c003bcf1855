"""Several replicas on one PostgreSQL: plain servers, and Ray Serve's."""

import json
import os
import subprocess
import sys

import openai
import pytest

from preheat.chat.shared_state import ErasureLog
from preheat.cluster.affinity import affinity_of
from tests.support.live import LiveServer, cached, user, wait_for
from tests.support.storage import Store

TEXT = "Answer briefly, and never mention the weather in Bergen. " * 8
PIN = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.slow
def test_plain_servers_share_pins_responses_and_erasures(tiny_folder, postgres, tmp_path):
    url = postgres.new_database()
    with (
        LiveServer(tiny_folder, *Store(tmp_path / "a", url).flags) as first,
        LiveServer(tiny_folder, *Store(tmp_path / "b", url).flags) as second,
    ):
        pinned, elsewhere = first.ask(TEXT, **PIN).usage, second.ask(TEXT).usage
        written = pinned.prompt_tokens_details.cache_write_tokens
        assert (elsewhere.prompt_cache_hit_tokens, elsewhere.cost_details["pin_credit"]) == (
            0,
            pytest.approx(written * 0.9e-6),
        )
        response = first.client.responses.create(model="any", input="Hi", max_output_tokens=2)
        assert second.client.responses.retrieve(response.id) == response

        first.http.delete("/v1/cache").raise_for_status()
        wait_for(lambda: not any(tier["tokens"] for tier in second.http.get("/v1/cache").json()["tiers"].values()))
        assert cached(second.ask(TEXT)) == 0
        with pytest.raises(openai.NotFoundError):
            second.client.responses.retrieve(response.id)


@pytest.mark.slow
def test_a_restart_does_not_repeat_the_servers_own_erasure(tiny_folder, postgres, tmp_path):
    store = Store(tmp_path, postgres.new_database())
    with LiveServer(tiny_folder, *store.flags) as live:
        live.http.delete("/v1/cache").raise_for_status()
        wait_for((tmp_path / "erasures-done").exists)
    assert ErasureLog(store.database).pending() == []


def test_all_turns_of_a_conversation_have_one_affinity():
    def affinity(**body):
        return affinity_of(json.dumps(body).encode())

    later = [{"role": "assistant", "content": "Hello"}, *user("More")]
    header = {"type": "text", "text": "x-anthropic-billing-header: 7"}
    first = affinity(messages=[{"role": "system", "content": "Rules"}, *user("Hi")])
    assert first == affinity(
        system=[header, {"text": "Rules", **PIN}], messages=[*user([{"text": "Hi", **PIN}]), *later]
    )
    assert first == affinity(instructions="Rules", input="Hi") == affinity(previous_response_id=f"resp_{first}abc")
    assert first not in (
        affinity(instructions="Rules", input="Ho"),
        affinity(instructions="Rules", input="Hi", cache_salt="s"),
    )
    assert {affinity(messages=[1]), affinity(messages=user([2])), affinity(), affinity_of(b"[")} == {None}


@pytest.mark.slow
def test_two_replicas_on_ray(tiny_folder, postgres, tmp_path):
    isolated = [
        "unshare",
        "--net",
        *["--map-root-user"] * bool(os.geteuid()),
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep Ray from reaching outside")
    scenario = [sys.executable, "-m", "tests.operations.on_ray", tiny_folder, tmp_path, postgres.new_database()]
    subprocess.run([*isolated, *scenario], check=True, timeout=500)
