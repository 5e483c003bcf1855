"""CPU kernels for hardware that is not here must at least compile, and to the instructions that make them fast."""

import re

import pytest

from tests.support.live import output_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        (
            ("x86_64-unknown-linux-gnu", "cascadelake", "+avx512f,+avx512bw,+avx512vnni"),
            [r"vfmadd\w+\s.*zmm", r"vcvtph2ps\s.*zmm", r"vpdpwssd\s.*zmm"],
        ),
        (
            ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
            [r"fmla\s+v\d+\.4s", r"fcvtl2?\s", r"zip1\s", r"sdot\s"],
        ),
    ],
    ids=["avx512", "arm"],
)
def test_cpu_kernels_compile(target, wanted):
    assembly = output_of("tests.support.compile_for_cpu", *target)
    assert [pattern for pattern in wanted if not re.search(pattern, assembly)] == []
    assert not re.search(r"__(extend|trunc)\w*hf|\bfmaf\b", assembly)  # library calls, which the JIT may not find
