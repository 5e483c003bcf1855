"""Reads the next matrices in other threads, while the back end lays out the one before them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from preheat_model.host import usable_cores
from preheat_model.quantized import Weight
from preheat_model.spec import ModelSpec
from preheat_model.weights.base import Role
from preheat_model.weights.shapes import Shape, matrix_shapes

# `matrix_shapes` lists these in the order in which they are loaded.
_LARGE = ("qkv", "query", "output", "gate_up", "down", "expert_gate_up", "expert_down")
_WEIGHTS_AHEAD = 1 << 25
_MAX_THREADS = 3  # More would mostly wait for the GIL.


class ReadAhead:
    def __init__(self, read: Callable[[Role, int, int], Weight], spec: ModelSpec) -> None:
        self._read = read
        self._order = [
            Shape(shape.role if shape.role.expert is None else shape.role._replace(expert=copy), *shape[1:3])
            for shape in matrix_shapes(spec)
            if shape.role.name in _LARGE
            for copy in range(shape.copies)
        ]
        self._places = {shape: place for place, shape in enumerate(self._order)}
        self._threads = ThreadPoolExecutor(min(max(usable_cores() - 1, 1), _MAX_THREADS))
        self._started: dict[Shape, Future[Weight]] = {}

    def read_matrix(self, role: Role, outputs: int, inputs: int) -> Weight:
        shape = Shape(role, outputs, inputs)
        started = self._started.pop(shape, None)
        if shape in self._places:
            self._started = {each: self._started.get(each) or self._start(each) for each in self._after(shape)}
        if started is None:
            return self._read(role, outputs, inputs)
        return started.result()

    def _start(self, shape: Shape) -> Future[Weight]:
        return self._threads.submit(self._read, shape.role, shape.outputs, shape.inputs)

    def _after(self, shape: Shape) -> list[Shape]:
        following: list[Shape] = []
        num_weights = 0
        for place in range(self._places[shape] + 1, len(self._order)):
            following.append(self._order[place])
            num_weights += following[-1].outputs * following[-1].inputs
            if num_weights >= _WEIGHTS_AHEAD:
                break
        return following
