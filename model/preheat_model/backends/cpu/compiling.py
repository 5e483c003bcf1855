"""How the kernels are compiled, and where the result is kept."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Never

import numba
from llvmlite import binding
from numba.core import event
from tqdm import tqdm

from preheat_model import batch, host, spec
from preheat_model.backends import kv_int8, quantization

TRIPLE = binding.get_process_triple()
CPU_NAME = numba.config.CPU_NAME or binding.get_host_cpu_name()
_FEATURES = numba.config.CPU_FEATURES  # It is empty if Numba was told to compile for a generic processor.
CPU_FEATURES = set((binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES).split(","))

_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @square(<16 x i8> %bytes) {
  %words = sext <16 x i8> %bytes to <16 x i32>
  %squares = mul <16 x i32> %words, %words
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
  ret i32 %sum
}
"""


def assembly_of(source: str) -> str:
    """What LLVM makes of this IR for the processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(CPU_NAME, ",".join(CPU_FEATURES), opt=3)
    module = binding.parse_assembly(source)
    module.triple = TRIPLE
    module.data_layout = str(machine.target_data)
    return str(machine.emit_assembly(module))


def has_arm_dot_products() -> bool:
    """LLVM may know of them only by the processor's name, so the list of features cannot tell."""
    return TRIPLE.startswith(("aarch64", "arm64")) and "sdot" in assembly_of(_DOT_PRODUCT)


def _kernel_folder() -> Path:
    """Numba notices changes only in a function's own file, so the folder is named after all the sources."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += (Path(str(module.__file__)) for module in (batch, kv_int8, quantization, spec))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return host.cache_folder() / "kernels" / digest.hexdigest()[:16]


numba.config.CACHE_DIR = str(_kernel_folder())

_COMMON = {"error_model": "numpy", "no_cfunc_wrapper": True}
entry_point = numba.njit(nogil=True, cache=True, **_COMMON)
kernel = numba.njit(_nrt=False, no_cpython_wrapper=True, **_COMMON)
inline = numba.njit(_nrt=False, no_cpython_wrapper=True, forceinline=True, **_COMMON)


class _Progress(event.Listener):
    bar: "tqdm[Never] | None" = None

    def on_start(self, _: event.Event) -> None:
        if self.bar is None:
            self.bar = tqdm(desc="Compiling the CPU kernels, only this once", unit=" functions")

    def on_end(self, _: event.Event) -> None:
        assert self.bar is not None
        self.bar.update()


@contextmanager
def announce_compiling() -> Iterator[None]:
    """Show progress if anything has to be compiled."""
    with event.install_listener("numba:compile", _Progress()) as progress:
        yield
    if progress.bar is not None:
        progress.bar.close()
