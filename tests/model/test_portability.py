"""CPU kernels for hardware that is not here must at least compile, and to the instructions that make them fast."""

import re

import pytest

from tests.support.live import output_of

pytestmark = pytest.mark.slow


AVX512 = ("x86_64-unknown-linux-gnu", "cascadelake", "+avx2,+avx512f,+avx512bw,+avx512vl,+avx512vnni")
AVX_VNNI = ("x86_64-unknown-linux-gnu", "alderlake", "+avx2,+avxvnni")
ARM = ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
OLD_ARM = ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon")
CASES = {
    "avx512": (AVX512, "interpreter", [r"vfmadd\w+\s.*zmm", r"vcvtph2ps\s.*zmm", r"vpdpwssd\s.*zmm"]),
    "arm": (ARM, "interpreter", [r"fmla\s+v\d+\.4s", r"fcvtl2?\s", r"zip1\s", r"sdot\s"]),
    "avx512, quantized": (AVX512, "quantized", [r"vpdpbusd\s.*zmm", r"vpshufb\s"]),
    "avx-vnni, quantized": (AVX_VNNI, "quantized", [r"\{vex\}\s+vpdpbusd\s.*ymm"]),
    "arm, quantized": (ARM, "quantized", [r"sdot\s", r"tbl\s"]),
    "arm without dot products, quantized": (OLD_ARM, "quantized", [r"sm(ull|lal)2?\s"]),
}


@pytest.mark.parametrize(("target", "kernels", "wanted"), CASES.values(), ids=CASES)
def test_cpu_kernels_compile(target, kernels, wanted):
    assembly = output_of("tests.support.compile_for_cpu", *target, kernels)
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []
    assert not re.search(r"__(extend|trunc)\w*hf|\bfmaf\b", assembly)  # library calls, which the JIT may not find
