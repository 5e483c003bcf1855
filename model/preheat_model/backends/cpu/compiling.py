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

from preheat_model import batch, host

CPU_FEATURES = set((numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(","))


def _kernel_folder() -> Path:
    """Numba notices changes only in a function's own file, so the folder is named after all the sources."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(batch.__file__)]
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
