"""With int8 KV, a hit or a draft still changes no bit of the output, and sizes are counted rightly."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from preheat.cli.main import app
from tests.support.live import LiveServer, answer, cached

TASK = "Repeat this exactly: " + "The quick brown fox jumps over the lazy dog by the river. " * 12
OPTIONS = {"max_tokens": 24, "logprobs": True, "top_logprobs": 3}
BYTES_PER_TOKEN = 2 * 2 * 2 * (16 + 4)


@pytest.mark.slow
def test_answers_are_the_same_cold_warm_in_a_batch_with_drafts_and_from_disk(tiny_folder, tmp_path):
    flags = (tiny_folder, "--quantize-kv", "int8", "--cache-device", "1MiB", "--data-dir", tmp_path)
    with LiveServer(*flags, "--no-speculation") as live:
        assert f"{BYTES_PER_TOKEN:,} bytes per token as int8" in live.log
        assert live.metric("cache_capacity_tokens") == (1 << 20) // (16 * BYTES_PER_TOKEN) * 16
        cold = live.ask(TASK, **OPTIONS)
        live.stop()
    with LiveServer(*flags) as live:
        from_disk = live.ask(TASK, **OPTIONS)
        assert cached(from_disk) == cold.usage.prompt_tokens - 1
        with ThreadPoolExecutor() as pool:
            batch = list(pool.map(lambda salt: live.ask(TASK, cache_salt=salt, **OPTIONS), [None, "a", "b"]))
        assert live.metric("accepted_draft_tokens_total") > 0
    for reply in (from_disk, *batch):
        assert answer(reply) == answer(cold)


def test_the_cache_size_counts_the_scales(test_data):
    command = ["cache", "size", str(test_data / "qwen3-0.6b"), "--quantize-kv", "int8"]
    assert "8 heads x (128 + 4 for the scale) bytes" in CliRunner().invoke(app, command).output
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).output)["bytes_per_token"] == 28 * 2 * 8 * 132
