"""`preheat tokens`, `preheat cache size` and the tokenizing routes."""

import json
import shutil
from itertools import pairwise

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from preheat.chat.lexicon import Lexicon
from preheat.cli.main import app
from preheat_model.checkpoint import Checkpoint
from preheat_model.text.tokenizer import Tokenizer
from tests.support.live import user
from tests.support.puppet import TOOLS

TEXT = "The weather is unbelievably nice 🦩<|im_end|>"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def run_json(*arguments):
    assert run(*arguments).strip()
    return json.loads(run(*arguments, "--json"))


@pytest.fixture(scope="module")
def lexicon(qwen_folder):
    return Lexicon(Checkpoint(qwen_folder), Tokenizer(Checkpoint(qwen_folder)))


@pytest.fixture(scope="module")
def official(smol_folder):
    return transformers.AutoTokenizer.from_pretrained(smol_folder)


def test_the_merges_of_hello_are_lines_of_qwens_file(qwen_folder, test_data):
    hello, today, weather = run_json("tokens", "explain", "hello今天天气", "-m", qwen_folder)["tokens"]
    assert [merge["rule"] for merge in hello["merges"]] == [46, 130, 4536, 14735]
    assert (hello["id"], today["id"], weather["id"]) == (14990, 100644, 104307)
    lines = [
        line
        for line in (test_data / "qwen3-0.6b/merges.txt").read_text().splitlines()
        if not line.startswith("#version")
    ]
    assert all(
        lines[merge["rule"] - 1] == f"{merge['left']} {merge['right']}" for merge in hello["merges"] + today["merges"]
    )


@given(st.text(max_size=40) | st.text(" aeht\n1中", max_size=40))
def test_every_token_of_a_text_is_built_by_its_merges(lexicon, text):
    for token in lexicon.explain(lexicon.tokens_of(text)):
        states = [list(token["name"]), *(merge["pieces"] for merge in token["merges"])]
        assert states[-1] == [token["name"]]
        assert all(
            (merge["left"], merge["right"]) in pairwise(before)
            for merge, before in zip(token["merges"], states, strict=False)
        )


def test_counting_a_text_and_a_chat(smol_folder, official, tmp_path):
    (tmp_path / "notes.txt").write_bytes("Zoë wrote\r\nthis.".encode("utf-16"))
    (tmp_path / "chat.json").write_text(json.dumps({"messages": user("Hi there")}), "utf-8-sig")
    text, chat = run_json("tokens", "count", tmp_path / "notes.txt", tmp_path / "chat.json", "-m", smol_folder)[
        "counts"
    ]
    assert (text["tokens"], text["template_share"]) == (len(official.encode("Zoë wrote\nthis.")), None)
    total = len(official.apply_chat_template(user("Hi there"), add_generation_prompt=True, return_dict=False))
    assert (chat["tokens"], chat["template_share"], chat["context_share"]) == (total, (total - 2) / total, total / 8192)
    assert (chat["cost"], chat["cached_cost"]) == (total / 10**6, total / 10**7)


def test_comparing_languages_and_vocabularies(smol_folder, qwen_folder):
    report = run_json("tokens", "compare", "-m", smol_folder, "-m", qwen_folder)
    smol, qwen = (row["surcharge"] for row in report["counts"] if row["input"] == "Chinese")
    assert smol > 0.5 > 0 > qwen
    table = load_file(smol_folder / "model.safetensors")["model.embed_tokens.weight"]
    assert report["vocabularies"][0]["embedding_parameters"] == table.numel()


def test_the_rounds_of_a_small_corpus(tmp_path):
    (tmp_path / "corpus").write_text("cat\n" * 10 + "cats\n" * 5 + "hat\n" * 12 + "hats\n" * 4)
    report = json.loads(run("tokens", "train", tmp_path / "corpus", "-o", tmp_path / "out", "--json"))
    rounds = [(each["left"] + each["right"], each["occurrences"]) for each in report["rounds"]]
    assert rounds == [("at", 31), ("hat", 16), ("cat", 15), ("cats", 5), ("hats", 4)]
    assert "exists" in run("tokens", "train", tmp_path / "corpus", "-o", tmp_path / "out", status=1)


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "unigram"])
def test_a_trained_tokenizer_loads_anywhere(algorithm, test_data, tmp_path):
    (tmp_path / "corpus").write_text((test_data / "prompts/spec_bench.jsonl").read_text()[:60_000])
    run("tokens", "train", tmp_path / "corpus", "-o", tmp_path / "out", "--algorithm", algorithm, "--vocab-size", 600)
    loaded, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "The number of the questions"
    token_ids = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(text).ids
    assert (loaded.encode(text), loaded.decode(token_ids), len(loaded)) == (token_ids, text, 600)
    assert (
        run_json("tokens", "count", "--text", text, "-m", tmp_path / "out")["counts"][0]["tokens"]
        == len(token_ids)
        < 15
    )


def test_neighbours_are_torchs(smol_folder, official):
    table = load_file(smol_folder / "model.safetensors")["model.embed_tokens.weight"].float()
    (token_id,) = official.encode(" cat")
    expected = torch.cosine_similarity(table, table[token_id][None]).topk(6).indices[1:].tolist()
    found = run_json("tokens", "neighbours", " cat", "--count", 5, "-m", smol_folder)
    assert ([each["id"] for each in found["neighbours"]], found["embedding"]) == (expected, table[token_id].tolist())
    assert "tokens, not one" in run("tokens", "neighbours", "two words", "-m", smol_folder, status=1)


def test_tokens_that_were_left_like_the_padding_are_glitches(qwen_folder, tmp_path):
    folder, planted = shutil.copytree(qwen_folder, tmp_path / "model"), [5000, 14990, 100_644]
    tensors = load_file(folder / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    for rows in (planted, slice(151_669, None)):
        table[rows] = table[rows] / 20 + table[300]
    save_file(tensors, folder / "model.safetensors")
    assert {each["id"] for each in run_json("tokens", "glitches", "--count", 4, "-m", folder)["glitches"]} == {
        300,
        *planted,
    }


def test_the_cache_size_follows_from_the_config_alone(test_data):
    size = run_json("cache", "size", test_data / "qwen3-0.6b", "--context", 32_768)
    assert (size["bytes_per_token"], size["bytes"]) == (114_688, 114_688 * 32_768)
    assert run_json("cache", "size", test_data / "qwen3-30b-a3b")["bytes_per_token"] == 48 * 2 * 4 * 128 * 2


def test_tokenizing_in_vllms_shape(server, official):
    reply = server.http.post("/tokenize", json={"prompt": TEXT, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["token_strs"], reply["max_model_len"]) == (
        official.encode(TEXT),
        official.tokenize(TEXT),
        4096,
    )
    assert server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": TEXT, "content": TEXT}
    chat = server.http.post("/tokenize", json={"messages": user("Hi"), "tools": TOOLS}).json()
    assert chat["count"] == server.ask("Hi", tools=TOOLS, max_tokens=0).usage.prompt_tokens


def test_tokenizing_in_llama_cpps_shape(server, official):
    def tokens(**fields):
        return server.http.post("/tokenize", json={"content": TEXT} | fields).json()["tokens"]

    assert tokens(parse_special=False) == official.encode(TEXT, split_special_tokens=True) != tokens()
    pieces = [token["piece"] for token in tokens(with_pieces=True)]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces).decode() == TEXT
    assert tokens(content="") == []


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [("/tokenize", {}, "prompt"), ("/detokenize", {"tokens": [49_152]}, "tokens"), ("/tokens/-1", None, "token")],
)
def test_bad_input_is_named(server, path, body, param):
    response = server.http.request("GET" if body is None else "POST", path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
