"""A process that the kit started: its log, what /proc says of it, and its end."""

import ctypes
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Child:
    def __init__(
        self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str], inherits: Sequence[int] = ()
    ) -> None:
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=inherits,
                # However the kit ends, nothing stays behind to hold the GPU.
                preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL)),
            )

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def terminate(self, seconds: float) -> int | None:
        """Its status after SIGTERM, or None if it had to be killed."""
        self.process.terminate()
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.close()

    def close(self) -> None:
        self.process.kill()
        # One that is stuck in the driver cannot be killed, and must not hold the kit up.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        # Python's report of a crash begins with the cause, and ends with a list of modules.
        said = [line for line in lines if line.startswith("Fatal Python error")] or lines or ["nothing"]
        return said[-1][:300]

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def thread_seconds(self, name: str) -> float | None:
        """The CPU time of its thread of this name."""
        for stat in Path(f"/proc/{self.process.pid}/task").glob("*/stat"):
            with suppress(OSError):
                if found := re.search(rf"\({re.escape(name)}\) (.*)", stat.read_text()):
                    user, system = found[1].split()[11:13]
                    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return None


def ending(status: int | None) -> str:
    if status is None:
        return "hung"
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
