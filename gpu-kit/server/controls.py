"""What the kit can have the engine's thread do between two steps, by a POST to /control/NAME."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import torch

from server.engine import Engine
from server.truth import Loop

CHILD_PATIENCE_S = 4
PROFILED_STEPS = 12


def describe(engine: Engine) -> dict[str, str | None]:
    return {
        "device": engine.device.name,
        "Python": sys.version.split()[0],
        "PyTorch": torch.__version__,
        "CUDA": torch.version.cuda,
        "transformers": version("transformers"),
    }


def switch(engine: Engine, loop: Loop) -> None:
    engine.switch(loop)


def foreign_bytes(engine: Engine) -> int | None:
    return engine.device.foreign_bytes()


def fork(engine: Engine, leave_by: str) -> int | None:
    """The status of a child that calls libc's `exit`, which runs the libraries' handlers, or `_exit`, which does not.

    None if it hangs.
    """
    leave = getattr(ctypes.PyDLL(None), leave_by)
    child = os.fork()
    if child == 0:
        # The shim's flush period passes twice.
        time.sleep(0.1)
        leave(0)
    deadline = time.monotonic() + CHILD_PATIENCE_S
    while time.monotonic() < deadline:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return None


def profile(engine: Engine) -> int:
    """How many events on the GPU torch.profiler sees in the next steps."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profiler:
        for _ in range(PROFILED_STEPS):
            engine.advance()
    return sum(event.device_type == torch.profiler.DeviceType.CUDA for event in profiler.events() or [])


CONTROLS: dict[str, Callable[..., object]] = {
    control.__name__: control for control in (describe, switch, foreign_bytes, fork, profile)
}
