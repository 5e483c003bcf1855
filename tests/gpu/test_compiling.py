"""What Triton's compiler makes of the kernels, for cards that need not be here."""

import json

import pytest

from tests.support.live import output_of

pytestmark = pytest.mark.slow

WAIT = "ACQBULK"  # what `griddepcontrol.wait` becomes
USUAL = {"norm", "gate", "rotate", "attend", "attend_one", "merge", "one_token", "tokens", "sum_parts"}
FOR_GEMMA = {"scale_add", "cap", "route", "group", "grouped", "sum_choices", "expert_gate", "expert_down"}
ON_TENSOR_CORES = {"attend", "attend_one", "tokens", "grouped"}
LOADING_EARLY = {"norm", "rotate", "attend_one", "one_token", "tokens"}


@pytest.mark.parametrize(
    ("card", "model", "quantization", "overlapping"),
    [
        ("H100", "Qwen3-0.6B", "none", USUAL),
        ("RTX3090", "an odd vocabulary", "int8", USUAL),
        ("RTX3090", "Gemma-4-26B-A4B", "none", USUAL | FOR_GEMMA),
    ],
    ids=["dense", "int8", "experts and wide heads"],
)
def test_the_start_compiles_all_that_steps_need(card, model, quantization, overlapping):
    lines = output_of("tests.support.compile_for_gpu", card, model, quantization).splitlines()
    kernels = list(map(json.loads, lines))
    names = [kernel["name"].removeprefix("_").removesuffix("_kernel") for kernel in kernels]
    assert set(names) > overlapping
    for name, kernel in zip(names, kernels, strict=True):
        code = kernel["code"]
        assert (WAIT in code) == (card == "H100" and name in overlapping), name
        assert any("MMA." in each for each in code) == (name in ON_TENSOR_CORES), name
        if card == "H100":
            assert kernel["spilled"] <= 32, name  # bytes
        if WAIT in code:
            early = code[: code.index(WAIT)]
            assert not any(each.startswith("STG") for each in early), name
            assert "LDG.E.128" in early or name not in LOADING_EARLY, name
