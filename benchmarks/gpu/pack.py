"""Packs all that the GPU run needs on a machine with no network, which has only torch, Triton and transformers."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ROOT = Path(__file__).parents[2]
_MAX_BYTES = 60_000_000
_FOR_THE_TESTS = ("anthropic", "httpx", "hypothesis", "jsonschema", "openai", "psycopg[binary]", "pytest")
# Torch and transformers bring these, in versions that suit them. Only the CPU back end needs Numba.
_LEFT_OUT = {"torch", "numpy", "tokenizers", "safetensors", "huggingface-hub", "numba"}
_SOURCES = ("benchmarks", "tests/gpu", "tests/support")
_FILES = ("pyproject.toml", "tests/__init__.py", "tests/conftest.py")
_DATA = ("qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b", "prompts")
_GLIBC_MINORS = (17, 24, 26, 27, 28, 31, 34)

_RUN = """#!/bin/sh
# Checks, tests and times this machine's GPU. It installs nothing outside a temporary folder. Try --help.
set -e
kit=$(cd "$(dirname "$0")" && pwd)
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python=${PYTHON:-python3}
"$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$site" "$kit"/wheels/*.whl
PYTHONPATH="$kit:$site" PREHEAT_TEST_DATA="$kit/data" HF_HUB_OFFLINE=1 "$python" -m benchmarks.gpu "$@"
"""


def pins_for(requirements: Iterable[str], python_version: str) -> set[str]:
    """These packages and all that they need, each at the version that is installed here."""
    pins: set[str] = set()
    pending = [(Requirement(text), "") for text in requirements]
    while pending:
        requirement, extra = pending.pop()
        name = canonicalize_name(requirement.name)
        machine = {"extra": extra, "python_version": python_version, "python_full_version": f"{python_version}.0"}
        if name in _LEFT_OUT or (requirement.marker and not requirement.marker.evaluate(machine)):
            continue
        package = distribution(name)
        pins.add(f"{name}=={package.version}")
        pending += [(Requirement(text), each) for text in package.requires or () for each in ("", *requirement.extras)]
    return pins


def pack_wheels(folder: Path, python_version: str, processor: str) -> None:
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    pins = pins_for([*project["dependencies"], *_FOR_THE_TESTS], python_version)
    platforms = [f"manylinux2014_{processor}", *(f"manylinux_2_{minor}_{processor}" for minor in _GLIBC_MINORS)]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *(f"--platform={p}" for p in platforms)]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={folder}", str(_ROOT)], check=True)
    subprocess.run([*pip, "download", "--no-deps", f"--dest={folder}", *target, *sorted(pins)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PREHEAT_TEST_DATA"), help="holds qwen3-0.6b/")
    parser.add_argument("--python", default="3.12", help="the other machine's version of Python")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="the other machine's")
    options = parser.parse_args()
    if options.data is None:
        parser.error("name the folder of test data with --data or PREHEAT_TEST_DATA")
    kit = _ROOT / "dist" / "gpu-kit"
    shutil.rmtree(kit, ignore_errors=True)
    pack_wheels(kit / "wheels", options.python, options.processor)
    for name in _SOURCES:
        shutil.copytree(_ROOT / name, kit / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _FILES:
        shutil.copyfile(_ROOT / name, kit / name)
    for name in _DATA:
        shutil.copytree(options.data / name, kit / "data" / name, copy_function=shutil.copyfile)
    (kit / "run").write_text(_RUN)
    (kit / "run").chmod(0o755)
    size = sum(file.stat().st_size for file in kit.rglob("*") if file.is_file())
    print(f"Packed {size / 1e6:.1f} MB into {kit}. Copy that folder, and there run: sh gpu-kit/run")
    if size > _MAX_BYTES:
        sys.exit(f"That is more than {_MAX_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
