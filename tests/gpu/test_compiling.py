"""What Triton's compiler makes of the kernels, for cards that need not be here."""

import json

import pytest

from tests.support.live import output_of

pytestmark = pytest.mark.slow

WAIT = "ACQBULK"  # what `griddepcontrol.wait` becomes
OVERLAPPING = {
    f"_{name}_kernel"
    for name in ("norm", "gate", "rotate", "attend", "attend_one", "merge", "one_token", "tokens", "sum_parts")
}


@pytest.mark.parametrize(
    ("card", "model", "quantization"), [("H100", "Qwen3-0.6B", "none"), ("RTX3090", "an odd vocabulary", "int8")]
)
def test_the_start_compiles_all_that_steps_need(card, model, quantization):
    kernels = [
        json.loads(line) for line in output_of("tests.support.compile_for_gpu", card, model, quantization).splitlines()
    ]
    assert {kernel["name"] for kernel in kernels} > OVERLAPPING
    for kernel in kernels:
        name, code = kernel["name"], kernel["code"]
        assert (WAIT in code) == (card == "H100" and name in OVERLAPPING), name
        assert any("MMA." in each for each in code) == (
            name in ("_attend_kernel", "_attend_one_kernel", "_tokens_kernel")
        )
        if card == "H100":
            assert kernel["spilled"] <= 32, name  # bytes
        if WAIT in code:
            early = code[: code.index(WAIT)]
            assert not any(each.startswith("STG") for each in early), name
            assert "LDG.E.128" in early or name in (
                "_gate_kernel",
                "_attend_kernel",
                "_merge_kernel",
                "_sum_parts_kernel",
            ), name
