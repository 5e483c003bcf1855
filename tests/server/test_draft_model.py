"""`--draft-model` on a live server."""

import json
import shutil

import pytest

from preheat.errors import SettingsError
from preheat.startup.assembly import worker_config
from preheat.startup.settings import Settings, load_settings
from preheat_model.errors import LoadError
from tests.support.checkpoints import SMOL
from tests.support.live import LiveServer, answer, cached, wait_for

STORY = "The lighthouse keeper counted ships, and wrote each name in a green book. " * 6
OPTIONS = [
    {},
    {"temperature": 0.7, "seed": 1, "top_p": 0.9, "n": 2},
    {"temperature": 0.5, "seed": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "dry_multiplier": 0.3},
    {"guided_json": {"type": "array", "minItems": 5, "items": {"enum": ["the first option", "the second one"]}}},
    {"stop": " and", "min_tokens": 5, "bad_words": ["the sea"]},
]


def copy_with(folder, target, name, change):
    shutil.copytree(folder, target)
    content = json.loads((target / name).read_text())
    change(content)
    (target / name).write_text(json.dumps(content))
    return target


def test_a_draft_model_that_does_not_suit_is_refused_by_name(tiny_folder, qwen_folder, tmp_path):
    with pytest.raises(SettingsError, match=r"--draft-model: .* has another tokenizer than .* Token \d+ is"):
        worker_config(Settings(model=str(tiny_folder), draft_model=str(qwen_folder)))
    with pytest.raises(LoadError, match=r"--draft-model: Cannot load .*missing: there is no such folder"):
        worker_config(Settings(model=str(tiny_folder), draft_model=str(tmp_path / "missing")))


def test_control_tokens_may_differ_and_a_config_file_names_it_from_its_own_folder(tiny_folder, tmp_path):
    def rename_a_control_token(tokenizer):
        token = tokenizer["added_tokens"][-1]
        tokenizer["model"]["vocab"]["<spare>"] = tokenizer["model"]["vocab"].pop(token["content"])
        token["content"] = "<spare>"

    draft = copy_with(tiny_folder, tmp_path / "small", "tokenizer.json", rename_a_control_token)
    (tmp_path / "preheat.toml").write_text('draft-model = "small"')
    flags = {"model": str(tiny_folder), "config": tmp_path / "preheat.toml"}
    assert worker_config(load_settings(flags)).draft_model.checkpoint.folder == draft
    assert worker_config(load_settings(flags | {"no_speculation": True})).draft_model is None


@pytest.mark.slow
def test_replies_and_receipts_are_the_same_and_its_kv_outlives_a_restart(server, tiny_folder, tmp_path, salt):
    """The draft model is a random one, so nearly all of its guesses must be rejected."""
    draft = copy_with(
        tiny_folder, tmp_path / "draft", "config.json", lambda config: config.update(max_position_embeddings=512)
    )
    flags = (SMOL, "--draft-model", draft, "--data-dir", tmp_path / "data", "--cache-device", "128MiB")
    with LiveServer(*flags) as live:
        assert "it drafts only for the first 512 tokens" in live.log
        for index, options in enumerate(OPTIONS):
            fields = {"max_tokens": 32, "logprobs": True, "top_logprobs": 2, "cache_salt": f"{salt} {index}"} | options
            reply, expected = (each.ask("Describe a harbour.", **fields) for each in (live, server))
            assert (answer(reply), reply.usage) == (answer(expected), expected.usage)
        assert live.metric("draft_model_drafted_tokens_total") > live.metric("draft_model_accepted_tokens_total")
        live.stop()

    # With a prior of nearly no cost, a fresh start uses the draft model at once.
    with LiveServer(*flags) as live:
        num_tokens = live.ask(STORY, max_tokens=1).usage.prompt_tokens
        wait_for(lambda: live.metric("draft_model_computed_tokens_total") >= num_tokens)
        live.stop()
    with LiveServer(*flags) as live:
        assert cached(live.ask(STORY, max_tokens=24)) == num_tokens - 1
        assert live.metric("draft_model_cached_tokens_total") >= num_tokens
        assert live.metric("draft_model_computed_tokens_total") < num_tokens / 2
        assert live.http.get("/v1/cache").json()["tiers"]["disk"]["bytes"]
        live.http.delete("/v1/cache").raise_for_status()
        assert not any(tier["bytes"] for tier in live.http.get("/v1/cache").json()["tiers"].values())
        assert not list((tmp_path / "data/cache/pages").iterdir())
        assert "Traceback" not in live.log
