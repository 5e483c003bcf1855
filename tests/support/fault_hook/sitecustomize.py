"""Plants the fault that FAULT names in a worker's CPU back end. It strikes while the file FAULT_TRIGGER exists."""

import ctypes
import os
import sys
from dataclasses import replace
from pathlib import Path

if "preheat.engine.worker" in sys.orig_argv:
    from preheat.engine import heartbeat, loading
    from preheat_model.backends.cpu.backend import CpuBackend

    fault = os.environ["FAULT"]
    trigger = Path(os.environ["FAULT_TRIGGER"])
    heartbeat.LEAST_SECONDS = float(os.environ.get("FAULT_DEADLINE", heartbeat.LEAST_SECONDS))
    real_run, real_attend, real_choose = CpuBackend.run, CpuBackend.attend, loading.choose_backend

    def run(backend, *arguments):
        if fault == "crash" and trigger.exists():
            ctypes.string_at(0)
        if fault == "hang" and trigger.exists():
            ctypes.PyDLL(None).sleep(3600)  # which keeps the interpreter's lock, so no other thread runs either
        return real_run(backend, *arguments)

    def attend(backend, qkv, attention):
        if fault == "wrong" and trigger.exists():
            attention = attention._replace(spec=replace(attention.spec, window=100))
        return real_attend(backend, qkv, attention)

    def choose_backend(*arguments, dependent_launch, **options):
        """The CPU stands in for a GPU that has dependent launch."""
        CpuBackend.uses_dependent_launch = dependent_launch and "FAULT_DEPENDENT_LAUNCH" in os.environ
        return real_choose(*arguments, **options)

    CpuBackend.run, CpuBackend.attend, loading.choose_backend = run, attend, choose_backend
