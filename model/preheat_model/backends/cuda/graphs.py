"""Records work on the GPU once, so that it can be launched again with one call."""

from collections.abc import Callable

import torch


class Recorder:
    """Its graphs share their working memory. So each must leave its results in tensors that were made beforehand."""

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        work()  # compiling and the libraries' set-up must happen outside the recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graphs[0].pool() if self._graphs else None):
            work()
        self._graphs.append(graph)
        return graph.replay
