"""The worker process. It talks on its standard input and output, and exits when the input closes."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from queue import SimpleQueue
from typing import Any

from preheat.engine.messages import EXIT_SECONDS, HEADER_BYTES, KERNEL_FAILURE, frame
from preheat.logs import configure_logging
from preheat_model.errors import LoadError, first_line

_KERNEL_MODULES = ("preheat_model.decoder", "preheat_model.backends.")
# Each report wakes the API process and a client, and on a CPU they take a core from the kernels for a millisecond.
_CPU_REPORT_SECONDS = 0.035


def main() -> None:
    # Ctrl-C and service managers signal both processes. The API process decides when the work is done.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not corrupt the messages.
    configure_logging()
    faulthandler.enable()  # A crash then leaves its stack in the log.
    # Torch would hand some of its own operations to Triton, which plain torch must be able to do without.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    output_lock = threading.Lock()

    def send(message: object) -> None:
        # The parent has died, which the reader of the input will notice.
        with output_lock, contextlib.suppress(BrokenPipeError):
            output.write(frame(message))
            output.flush()

    inbox: SimpleQueue[Any] = SimpleQueue()
    is_serving = threading.Event()
    threading.Thread(target=_read_until_closed, args=(inbox, is_serving), daemon=True).start()

    # These slow imports come only now, so that a parent's death is noticed during them too.
    gc.disable()  # They leave no garbage, and collections would take a fifth of their time.
    import torch

    from preheat.engine.heartbeat import StepDeadline
    from preheat.engine.loading import load
    from preheat.engine.loop import StepLoop

    gc.freeze()
    gc.enable()
    with torch.inference_mode():
        try:
            runner, scheduler, ready = load(inbox.get(), inbox.put, send)
        except LoadError as error:
            send(error)
        except (torch.OutOfMemoryError, MemoryError) as error:
            send(LoadError(f"Too little memory to load the model: {first_line(error)}"))
        else:
            gc.freeze()  # Otherwise every full collection would walk torch's objects in the middle of a stream.
            send(ready)
            is_serving.set()
            deadline = StepDeadline(send, scheduler.budget, runner.least_step_seconds)
            report_seconds = 0 if runner.is_asynchronous else _CPU_REPORT_SECONDS
            StepLoop(scheduler, runner, inbox, send, deadline.expect, report_seconds).serve()


def _is_kernel_failure(error: BaseException) -> bool:
    """A GPU reports its faults later, wherever the host next waits for it."""
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return False
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, torch.AcceleratorError) or any(module.startswith(_KERNEL_MODULES) for module in modules)


def _read_until_closed(inbox: SimpleQueue[Any], is_serving: threading.Event) -> None:
    try:
        while header := sys.stdin.buffer.read(HEADER_BYTES):
            inbox.put(pickle.loads(sys.stdin.buffer.read(int.from_bytes(header))))
    finally:
        if is_serving.is_set():  # A worker that is serving gets time to write its cache out.
            inbox.put(None)
            time.sleep(EXIT_SECONDS)
        os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except BaseException as error:
        traceback.print_exc()
        os._exit(KERNEL_FAILURE if _is_kernel_failure(error) else 1)
    os._exit(0)  # This exits without waiting for any thread.
