"""Finds out whether a model's weights would fit on the device, in a process of its own, since that needs torch."""

import pickle
import subprocess
import sys

from preheat.engine.messages import WorkerConfig
from preheat_model.errors import LoadError

REFUSED = 3  # Python does not use this exit status by itself.


def require_fit(config: WorkerConfig) -> None:
    """Refuse a model that will not fit. Any other failure is left to the worker, which can handle it."""
    command = [sys.executable, "-P", "-m", "preheat.engine.fit_process"]
    done = subprocess.run(command, input=pickle.dumps(config), capture_output=True)
    if done.returncode == REFUSED:
        raise LoadError(done.stdout.decode().strip())
