"""Kernels for hardware that is not here must at least compile, and to the instructions that make them fast."""

import json
import os
import re
import subprocess
import sys

import pytest


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", module, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("capability", ["80", "90"])
def test_cuda_kernels_compile(capability):
    pytest.importorskip("triton")
    kernels = [json.loads(line) for line in output_of("tests.support.compile_for_gpu", capability).splitlines()]
    names = {
        f"_{name}_kernel"
        for name in ("norm", "gate", "one_token", "rotate", "attend", "merge", "int8_product", "expand")
    }
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["mma"] == (kernel["name"] in ("_attend_kernel", "_int8_product_kernel"))
        if capability == "80":
            assert kernel["shared"] <= 99 * 1024  # the most that consumer cards give a block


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
