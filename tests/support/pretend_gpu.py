"""Runs the CUDA back end on a CPU, in Triton's interpreter, and holds it to the rules that a GPU would.

- A graph replays the recorded operations on the recorded tensors, and none of the Python that launched them.
- Nothing may be uploaded or read back while a graph is recorded.
- Before it waits for the kernel ahead, a kernel may not write, nor read what an earlier one of its chain wrote.
- Memory that nobody has written holds NaN.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from preheat_model.backends.base import Backend
from preheat_model.backends.cuda import gpu
from preheat_model.backends.cuda.prefill import DenseAttention

aten = torch.ops.aten
_WAIT_FOR_THE_DEVICE = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_ALLOCATE = {aten.empty, aten.empty_like, aten.new_empty}


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        masks = op.overloadpacket in (aten.index, aten.index_put_) and torch.bool in (
            index.dtype for index in arguments[1] if index is not None
        )
        waits = masks or op.overloadpacket in _WAIT_FOR_THE_DEVICE
        assert not waits, f"{op} would wait for the GPU inside a graph"
        result = op(*arguments, **options)
        if op.overloadpacket in _ALLOCATE:
            self.launches.append(lambda: result.fill_(float("nan") if result.is_floating_point() else -(1 << 30)))
            result.zero_()
        elif op._schema.is_mutable:
            self.launches.append(lambda: op(*arguments, **options))
        elif not op.is_view:
            self.launches.append(lambda: _copy(result, op(*arguments, **options)))
        return result

    def pool(self):
        return None

    def replay(self):
        for launch in self.launches:
            launch()


def _copy(targets, sources):
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        target.copy_(source)


@contextmanager
def _capture(graph, pool):
    Graph.recording = graph
    try:
        with graph:
            yield
    finally:
        Graph.recording = None


class Chain:
    """Kernels that may all be running at once: those since the last ordinary launch."""

    def __init__(self):
        self._written, self._own, self._overlaps, self._is_early = set(), set(), False, False
        self._operands = []

    @contextmanager
    def launch(self, overlaps, operands):
        # They are kept alive, or a test's next input could get an address that the chain has written.
        self._operands = [*self._operands, operands] if overlaps else [operands]
        self._written = self._written | self._own if overlaps else set()
        self._own, self._overlaps, self._is_early = set(), overlaps, False
        yield
        self.start_program()

    def end(self):
        """A copy to the device waits for all kernels ahead of it."""
        self._written, self._own, self._operands = set(), set(), []

    def start_program(self):
        assert not self._is_early, "a program ended without waiting, so the next kernel could overtake the last"
        self._is_early = self._overlaps

    def wait(self):
        self._is_early = False

    def read(self, addresses):
        assert not self._is_early or self._written.isdisjoint(addresses.tolist()), "a read came before the wait"

    def write(self, addresses):
        assert not self._is_early, "a write came before the wait"
        self._own.update(addresses.tolist())


def _before(patch, owner, name, action):
    original = getattr(owner, name)

    def both(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    patch.setattr(owner, name, both)


def _cpu_attention(self, queries, keys, values, *, is_causal):
    heads_first = (each[None].transpose(1, 2) for each in (queries, keys, values))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
        *heads_first, is_causal=is_causal, scale=self._spec.scale
    )
    return out[0].transpose(0, 1), lse[0].T


@contextmanager
def pretending(num_processors=4):
    chain, run, builder = Chain(), interpreter.InterpretedFunction.run, interpreter.interpreter_builder

    prepared, call = set(), interpreter.InterpretedFunction.__call__

    def call_quickly(function, *arguments, **options):
        """The interpreter prepares the language anew for each call of a helper, which is a third of its time."""
        if function.fn.__module__ in prepared:
            return function.rewrite()(*arguments, **options)
        prepared.add(function.fn.__module__)
        return call(function, *arguments, **options)

    def run_or_record(kernel, *arguments, launch_pdl=False, **options):
        def launch():
            prepared.clear()
            with _disable_current_modes(), chain.launch(launch_pdl, arguments), np.errstate(all="ignore"):
                run(kernel, *arguments, **options)

        Graph.recording.launches.append(launch) if Graph.recording else launch()

    def addresses(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]

    def forbid_recording(*_):
        assert not Graph.recording, "a graph would upload the same bytes at every replay"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "current", lambda: gpu.Gpu(num_processors, 227 << 10, overlaps_kernels=True))
        patch.setattr(gpu, "gdc_launch_dependents", lambda: None)
        patch.setattr(gpu, "gdc_wait", chain.wait)
        patch.setattr(interpreter.InterpretedFunction, "run", run_or_record)
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_quickly)
        _before(patch, builder, "set_grid_idx", lambda *_: chain.start_program())
        _before(patch, builder, "create_masked_load", lambda at, mask, *_: chain.read(addresses(at, mask)))
        _before(patch, builder, "create_masked_store", lambda at, _, mask, *__: chain.write(addresses(at, mask)))
        _before(patch, Backend, "upload", forbid_recording)
        _before(patch, Backend, "upload", lambda *_: chain.end())
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", _capture)
        patch.setattr(DenseAttention, "fused_attention", _cpu_attention)
        patch.setattr(DenseAttention, "time", lambda _, work: (work(), 1.0)[1])
        yield patch
