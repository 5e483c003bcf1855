"""Changes a worker as BENCHMARK_WORKER says. Python runs this file first if its folder is on the path."""

import os
import sys

if "preheat.engine.worker" in sys.orig_argv:
    from benchmarks.gpu import workers

    getattr(workers, os.environ["BENCHMARK_WORKER"])()
