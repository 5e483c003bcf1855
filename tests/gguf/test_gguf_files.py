"""Finding a GGUF model by its name, the commands that take one, and files that are damaged or unknown."""

import json
import random
import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from preheat.cli.main import app
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.errors import LoadError
from preheat_model.families.registry import read_spec
from preheat_model.gguf import names
from preheat_model.gguf.header import Strings, read_header
from preheat_model.text.tokenizer import Tokenizer
from preheat_model.weights.base import Role
from preheat_model.weights.choose import open_weights
from tests.gguf.samples import FROZEN, SPLIT, TEXTS, file_of, token_ids_of_source
from tests.support.live import LiveServer
from tests.support.steps import reference

QWEN = file_of("qwen3")


def load(model):
    checkpoint = Checkpoint.fetch(str(model))
    Tokenizer(checkpoint)
    spec = read_spec(checkpoint.read_json("config.json"))
    return Decoder(spec, open_weights(checkpoint, spec), reference(spec))


def refusal(model):
    with pytest.raises(LoadError) as raised:
        load(model)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def rewrite(source, target, keys=None, tensors=None):
    """A copy by the `gguf` package, with more keys, and with more tensors, each as (data, type), or None for fewer."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in (keys or {}).items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, stored in (
        {each.name: (each.data, each.tensor_type) for each in reader.tensors} | (tensors or {})
    ).items():
        if stored:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def run_json(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_header_is_what_the_packages_own_reader_gives():
    header, reader = read_header(SPLIT), gguf.GGUFReader(SPLIT)
    assert header.metadata.keys() == reader.fields.keys()
    for name, value in header.metadata.items():
        plain = value.read() if isinstance(value, Strings) else np.asarray(value).tolist()
        assert plain == pytest.approx(reader.fields[name].contents())
    for ours, theirs in zip(header.tensors, reader.tensors, strict=True):
        assert (ours.name, ours.type, ours.rows().tobytes()) == (theirs.name, theirs.tensor_type, theirs.data.tobytes())


def test_a_split_model_opens_by_any_part_and_by_its_folder(tmp_path):
    first, second = (shutil.copy(file, tmp_path) for file in Checkpoint.fetch(str(SPLIT)).weight_files())
    opened = {Checkpoint.fetch(str(model)) for model in (first, second, tmp_path, f"{tmp_path}:q4_k_m")}
    assert len(opened) == 1
    shutil.copy(QWEN, tmp_path / "other-BF16.gguf")
    assert refusal(tmp_path).endswith(f"as in {tmp_path}:Q4_K_M. It has: BF16, Q4_K_M.")
    assert "so its name must end in -00002-of-00002.gguf" in refusal(shutil.move(second, tmp_path / "renamed.gguf"))
    assert refusal(first) == f"Cannot read {second}: No such file or directory."


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m-q4_0-qat.gguf"),
        ("F16", "m.f16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("large-Q8_0.gguf", "large-Q8_0.gguf"),
        ("Q8_0", "several files for Q8_0. Put one after the colon: large-Q8_0.gguf, small-Q8_0.gguf."),
        ("Q4", "no GGUF file for Q4. It has: BF16, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL, f16, q4_0."),
    ],
)
def test_a_tag_picks_one_model(tag, chosen):
    files = [
        "m-Q4_K_M.gguf", "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf", "m-UD-Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf", "m-q4_0-qat.gguf", "m.f16.gguf", "mmproj-F16.gguf", "BF16/m-BF16-00001-of-00002.gguf",
        "BF16/m-BF16-00002-of-00002.gguf", "small-Q8_0.gguf", "large-Q8_0.gguf", "imatrix_unsloth.gguf", "README.md",
    ]  # fmt: skip
    try:
        answer = names.choose(files, tag, "It")
    except LoadError as error:
        answer = str(error).removeprefix("It has ")
    assert answer == chosen


def test_a_file_that_is_cut_anywhere_says_so(tmp_path):
    data, file = QWEN.read_bytes(), tmp_path / "cut.gguf"
    for length in [4, 23, *range(50, len(data), 2111), len(data) - 1]:
        file.write_bytes(data[:length])
        assert refusal(file).startswith(f"{file} is cut short")
    file.write_text("<html>Not found</html>")
    assert refusal(file).startswith(f"{file} is not a GGUF file")


def test_a_damaged_header_loads_or_gives_one_line(tmp_path):
    rng, file = random.Random(0), tmp_path / "damaged.gguf"
    source = file_of("granitemoe")
    length = read_header(source).tensors[0].start
    places = [*range(1500), *range(length - 1500, length)]  # The vocabulary lies between them.
    refusals = []
    for _ in range(60):
        data = bytearray(source.read_bytes())
        data[rng.choice(places)] = rng.randrange(256)
        file.write_bytes(data)
        try:
            load(file)
        except LoadError as error:
            refusals.append(str(error))
    assert len(refusals) > 30
    assert all(str(file) in each and each.isprintable() for each in refusals)


def test_a_scale_that_is_not_a_number_names_its_tensor(tmp_path):
    source, file = file_of("gpt_oss-MXFP4"), tmp_path / "damaged.gguf"
    data = bytearray(source.read_bytes())
    start = Checkpoint.fetch(str(source)).tensors["blk.1.attn_output.weight"].start
    data[start : start + 100] = b"\xff" * 100
    file.write_bytes(data)
    assert refusal(file).startswith(f"{file} is damaged: blk.1.attn_output.weight has a scale that is not a number")


@pytest.mark.parametrize(("type_id", "name"), [(144, "number 144"), (gguf.GGMLQuantizationType.Q1_0, "Q1_0")])
def test_an_unknown_type_is_named(tmp_path, type_id, name):
    data, file = bytearray(QWEN.read_bytes()), tmp_path / "unknown.gguf"
    struct.pack_into("<I", data, data.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 20, type_id)
    file.write_bytes(data)
    assert refusal(file) == f"{file} stores blk.1.ffn_up.weight in the type {name}, which is not supported."


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "The architecture 'mamba' is not supported"),
        ({"qwen3.expert_count": 8}, {}, "The architecture qwen3 with experts is not supported"),
        ({"qwen3.attention.causal": False}, {}, "sets attention.causal to False"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "The pre-tokenizer 'bloom' is not supported"),
        ({"tokenizer.ggml.model": "bert"}, {}, "The tokenizer 'bert' is not supported"),
        ({"qwen3.feed_forward_length": 64}, {}, "blk.0.ffn_up.weight has the shape (32, 32) and (32, 32), but"),
        ({}, {"blk.1.attn_k_norm.weight": None}, "has no tensor blk.1.attn_k_norm.weight"),
        ({}, {"blk.1.attn_sinks.weight": (np.ones(4, np.float32), None)}, "has a tensor blk.1.attn_sinks.weight"),
    ],
)
def test_what_cannot_be_computed_is_named(tmp_path, keys, tensors, message):
    file = rewrite(QWEN, tmp_path / "odd.gguf", keys, tensors)
    assert message in refusal(file)
    assert str(file) in refusal(file)


def test_an_end_token_of_the_wrong_type_still_ends_a_turn(tmp_path):
    types = read_header(QWEN).metadata["tokenizer.ggml.token_type"]
    end_id = Tokenizer(Checkpoint.fetch(str(QWEN))).control_id("<|im_end|>")
    types[end_id] = gguf.TokenType.NORMAL
    checkpoint = Checkpoint.fetch(
        str(rewrite(QWEN, tmp_path / "odd.gguf", {"tokenizer.ggml.token_type": types.tolist()}))
    )
    assert end_id in checkpoint.stop_token_ids() & Tokenizer(checkpoint).special_ids


def test_types_mix_within_a_matrix_whose_rows_were_reordered(tmp_path):
    source = file_of("llama3")
    stored = Checkpoint.fetch(str(source)).tensors
    types = {
        "blk.0.attn_q.weight": gguf.GGMLQuantizationType.Q8_0,
        "blk.0.attn_k.weight": gguf.GGMLQuantizationType.Q5_1,
    }
    mixed = {name: (gguf.quantize(stored[name].floats(), each), each) for name, each in types.items()}
    mixed["blk.0.attn_k.scale"] = (np.array([3], np.float32), None)  # NVFP4 keeps its upper level like this.
    expanded = {name: (gguf.dequantize(*mixed[name]), None) for name in types}
    expanded["blk.0.attn_k.weight"][0][:] *= 3

    def qkv(name, tensors):
        checkpoint = Checkpoint.fetch(str(rewrite(source, tmp_path / name, tensors=tensors)))
        weights = open_weights(checkpoint, read_spec(checkpoint.read_json("config.json")))
        return weights.read_matrix(Role("qkv", 0), 64, 32)

    joined = qkv("mixed.gguf", mixed)
    assert [len(part) for part in joined.parts] == [32, 16, 16]
    torch.testing.assert_close(joined.expand(), qkv("expanded.gguf", expanded))


def test_the_commands_take_a_file(tmp_path):
    explained = run_json("tokens", "explain", TEXTS[0], "-m", QWEN)["tokens"]
    assert [token["id"] for token in explained] == token_ids_of_source("qwen3")["texts"][0]
    assert run_json("cache", "size", QWEN)["bytes_per_token"] == 2 * 2 * 2 * 16 * 2

    table = next(each for each in gguf.GGUFReader(SPLIT).tensors if each.name == "token_embd.weight")
    vectors = torch.from_numpy(gguf.dequantize(table.data, table.tensor_type))[:509]
    nearest = torch.cosine_similarity(vectors, vectors[ord("a") - ord("!")]).topk(2).indices[1]
    assert run_json("tokens", "neighbours", "a", "-m", SPLIT)["neighbours"][0]["id"] == nearest

    # Counting needs only the tokenizer.
    other = rewrite(QWEN, tmp_path / "other.gguf", {"general.architecture": "mamba", "mamba.context_length": 100})
    (tmp_path / "text.txt").write_text(TEXTS[0])
    (count,) = run_json("tokens", "count", tmp_path / "text.txt", "-m", other)["counts"]
    assert (count["tokens"], count["context_share"]) == (len(explained), len(explained) / 100)


@pytest.mark.slow
def test_reading_a_header_imports_no_torch():
    script = (
        "import sys, preheat_model.checkpoint as c; c.Checkpoint.fetch(sys.argv[1]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, FROZEN / "llama3.gguf"], check=True)


@pytest.mark.slow
def test_a_split_quantized_model_is_served():
    with LiveServer(SPLIT, "--no-preheat") as live:
        options = {"response_format": {"type": "json_object"}}
        first, second = (live.ask(TEXTS[0], **options) for _ in range(2))
        assert "Traceback" not in live.log
    assert first.model == "llama-Q4_K_M"
    assert first.choices[0].message.content.startswith("{")
    assert first.choices[0].message.content == second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens == second.usage.prompt_tokens - 1
