"""The CPU's kernels for quantized weights, against the function that expands them."""

from functools import partial
from itertools import cycle

import pytest
import torch
from torch.nn import functional

from preheat_model.backends.cpu.backend import CpuBackend
from preheat_model.backends.cpu.product_check import row_runner
from preheat_model.backends.cpu.quantized import matmul, products
from preheat_model.backends.cpu.quantized.layout import Format
from preheat_model.backends.cpu.quantized.packing import PackedMatrix
from preheat_model.checkpoint import Checkpoint
from preheat_model.decoder import Decoder
from preheat_model.families.registry import read_spec
from preheat_model.quantized import Coding, Factors, Quantized, join
from preheat_model.weights.stored import StoredWeights
from tests.support.checkpoints import TINY, all_logits, random_model
from tests.support.steps import random_sequences, reference, run_interleaved

WIDE_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
NUM_ROWS = 64


def made_up(outputs, inputs, *, coding, group, coarse=torch.float16, fine=None, block=256, offsets=False, order=False):
    """Its weights have a spread of about 0.1."""
    codes = torch.randint(1 << coding.bits, (outputs, inputs), dtype=torch.uint8)
    if coding.is_float8:
        codes[codes & 127 == 127] = 1
    num_groups = -(-inputs // group)

    def factors(size):
        if fine is None:
            return Factors(((torch.rand(outputs, num_groups) + 0.5) * size).to(coarse))
        least = -128 if fine == torch.int8 else 0
        numbers = torch.randint(least, least + 256, (outputs, num_groups)).to(fine)
        return Factors(((torch.rand(outputs, max(inputs // block, 1)) + 0.5) * size / 128).to(coarse), numbers)

    scales = factors(0.1 / coding.values(codes).square().mean().sqrt())
    return Quantized(
        coding, codes, group, scales, factors(-0.08) if offsets else None, torch.randperm(inputs) if order else None
    )


Q4_K = partial(made_up, coding=Coding(4), group=32, fine=torch.uint8, offsets=True)
Q6_K = partial(made_up, coding=Coding(6, 32), group=16, fine=torch.int8)
Q8_0 = partial(made_up, coding=Coding(8, 128), group=32)
FP8 = partial(made_up, coding=Coding(8, is_float8=True), group=32, coarse=torch.float32)
COMMON = {"Q4_K": (Q4_K, 768), "Q6_K": (Q6_K, 512), "Q8_0": (Q8_0, 300), "FP8": (FP8, 300)}
OTHERS = {
    "1 bit": (partial(made_up, coding=Coding(1), group=64, offsets=True), 320),
    "Q2_K": (partial(Q4_K, coding=Coding(2), group=16), 512),
    "Q3_K": (partial(Q6_K, coding=Coding(3, 4)), 512),
    "Q5_0": (partial(made_up, coding=Coding(5, 16), group=32), 576),
    "Q5_K": (partial(Q4_K, coding=Coding(5)), 512),
    "7 bits in blocks of 96": (partial(Q4_K, coding=Coding(7), block=96), 576),
    "8 bits with offsets, by the row": (partial(made_up, coding=Coding(8), group=300, offsets=True), 300),
    "IQ4_XS": (partial(Q6_K, coding=Coding(4, table=WIDE_TABLE), group=32), 512),
    "MXFP4": (partial(made_up, coding=Coding(4, table=FP4_TABLE), group=32, coarse=torch.bfloat16), 288),
    "NVFP4": (
        partial(made_up, coding=Coding(4, table=FP4_TABLE), group=16, fine=torch.float8_e4m3fn, block=1024),
        272,
    ),
    "GPTQ": (partial(made_up, coding=Coding(4, 8), group=128, offsets=True, order=True), 424),
    "groups of 48": (partial(made_up, coding=Coding(4, 8), group=48), 336),
    "FP8 by the row, out of order": (partial(FP8, group=300, order=True), 300),
}
FORMATS = [pytest.param(*each, id=name) for name, each in COMMON.items()]
FORMATS += [pytest.param(*each, id=name, marks=pytest.mark.slow) for name, each in OTHERS.items()]


@pytest.fixture(scope="module")
def spec():
    return read_spec(TINY | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 1024})


def runner(spec, table, weight=None):
    return row_runner(CpuBackend(spec, 2), table, weight)


def as_kernels_round(inputs, weight):
    if weight.coding.is_float8:
        return inputs
    order = torch.arange(inputs.shape[1]) if weight.input_order is None else weight.input_order
    span = Format.of(weight).span
    spans = functional.pad(inputs[:, order], (0, -len(order) % span)).unflatten(1, (-1, span))
    peaks = spans.abs().amax(2, keepdim=True)
    rounded = (spans * (torch.tensor(127.0) / peaks)).round() * (peaks / 127)
    return rounded.flatten(1)[:, order.argsort()]


def check_products(spec, make, depth):
    torch.manual_seed(0)
    weight = make(75, depth)
    # The largest codes meet the largest inputs, which would show a sum that overflows.
    weight.codes[0] = (1 << weight.coding.bits) - 1 - weight.coding.is_float8
    weight.codes[1] = 0
    inputs = (torch.randn(NUM_ROWS, depth) * torch.rand(depth) ** 2).bfloat16().float()
    inputs[0] = 1
    inputs[1] = -1
    run = runner(spec, inputs, weight)
    together = run(range(NUM_ROWS))
    expected = as_kernels_round(inputs, weight).double() @ weight.expand().double().T
    torch.testing.assert_close(together.double(), expected, atol=2e-5, rtol=2e-5)
    for count in range(1, 12):
        assert torch.equal(run(range(count, 2 * count)), together[count : 2 * count])
    return weight


@pytest.mark.parametrize(("make", "depth"), FORMATS)
def test_products_and_embeddings_equal_those_of_the_expanded_weights(spec, make, depth):
    weight = check_products(spec, make, depth)
    rows = list(range(74, 10, -1))
    torch.testing.assert_close(runner(spec, weight)(rows), weight.expand()[rows], atol=1e-7, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_sums_in_32_bits_as_other_processors_make_them(spec, name, monkeypatch):
    def emit_plain_multiply(builder, form, arguments):
        with monkeypatch.context() as patch:
            patch.setattr(matmul, "products_for", products.Products)
            matmul.emit_multiply(builder, form, arguments)

    monkeypatch.setattr("preheat_model.backends.cpu.projections.emit_multiply", emit_plain_multiply)
    check_products(spec, *COMMON[name])


@pytest.mark.parametrize("make", [Q4_K, FP8])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(spec, make):
    inputs = torch.randn(3, 512)
    inputs[1, 300] = torch.inf
    outputs = runner(spec, inputs, make(40, 512))(range(3))
    assert outputs.isfinite().all(1).tolist() == [True, False, True]
    assert not outputs[1].isfinite().any()


def test_a_nan_among_fp8_weights_spoils_its_output(spec):
    weight = FP8(40, 64)
    weight.codes[7, 3] = 0xFF
    assert runner(spec, torch.randn(1, 64), weight)([0])[0].isnan().nonzero().tolist() == [[7]]


def test_the_check_passes_right_kernels_and_notices_one_wrong_code(spec, monkeypatch):
    backend = CpuBackend(spec, 1)
    for make in (Q4_K, FP8, partial(Q8_0, order=True)):
        backend.load_matrix(make(40, 512))
    assert [error < 1e-5 for error in backend.product_errors()] == [True] * 3
    fill = PackedMatrix.fill

    def fill_wrongly(packed, weights):
        fill(packed, weights)
        packed.tensors[1][0, 0, 0] ^= 4

    monkeypatch.setattr(PackedMatrix, "fill", fill_wrongly)
    assert backend.product_errors()[0] > 1e-3


def test_a_matrix_takes_about_the_room_of_its_file(spec):
    for make, stored_bits in ((Q4_K, 4.5), (Q6_K, 6.5625), (Q8_0, 8.5)):
        loaded = CpuBackend(spec, 1).load_matrix(make(1024, 1024)).weight
        assert loaded.nbytes * 8 / 1024**2 < stored_bits * 1.035


class MixedWeights(StoredWeights):
    """Cuts the matrices at odd rows, and gives each part the next of several formats."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        torch.manual_seed(0)
        self._makers = cycle([Q8_0, FP8, partial(Q8_0, order=True), lambda *shape: torch.randn(shape).bfloat16() / 10])
        self._cuts = cycle([[1], [0.5, 0.5], [0.3, 0.6, 0.1], [1], [1]])

    def read_matrix(self, role, outputs, inputs):
        stored = super().read_matrix(role, outputs, inputs)
        if role.name == "router":
            return stored
        sizes = [int(share * outputs) for share in next(self._cuts)]
        sizes[0] += outputs - sum(sizes)
        return join([next(self._makers)(size, inputs) for size in sizes])


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True, "num_hidden_layers": 3}),
        ("granitemoe", {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 40}),
    ],
)
def test_a_model_of_mixed_formats_agrees_with_plain_torch_and_with_itself_in_any_batch(family, overrides, tmp_path):
    random_model(family, **overrides).save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    spec = read_spec(checkpoint.read_json("config.json"))

    def decoder_on(backend):
        decoder = Decoder(spec, MixedWeights(checkpoint, spec), backend)
        backend.allocate(160, 1024)
        return decoder

    sequences = random_sequences([130, 40, 9])
    plain = decoder_on(reference(spec))
    expected = torch.cat([all_logits(plain, ids) for ids in sequences])
    alone = decoder_on(CpuBackend(spec, 1))
    logits = torch.cat([all_logits(alone, ids, step=1) for ids in sequences])
    errors = (logits - expected).std(1) / expected.std(1)
    assert errors.quantile(0.8) < 0.04  # At a few positions, rounding tips a router's choice.
    assert torch.equal(run_interleaved(decoder_on(CpuBackend(spec, 3)), sequences, 0), logits)
