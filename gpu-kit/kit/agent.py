"""The real `tokenprobe` binary. It only ever traces one of the kit's own servers, by PID."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from kit.child import Child, ending
from kit.schedule import Failed, wait_until
from kit.servers import Server
from kit.shim import PATIENCE_S

# The `--gpu` that gives each source of steps.
GPU_FLAGS = {"cupti": "cupti", "uprobes": "uprobes", "wire": "off"}


class Tracer(Child):
    """`tokenprobe run`."""

    def __init__(self, program: Path, pid: int, shim_socket: Path, source: str, files: Path, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self._port: int = spare.getsockname()[1]
        self.recording, self._steps = files.with_suffix(".recording"), files.with_suffix(".steps")
        flags = {
            "pid": pid,
            "gpu": GPU_FLAGS[source],
            "shim-socket": shim_socket,
            "record": self.recording,
            "steps": self._steps,
            "json": files.with_suffix(".requests"),
            "metrics-addr": f"127.0.0.1:{self._port}",
        }
        super().__init__([program, "run", *(f"--{flag}={value}" for flag, value in flags.items())], log, _environment())

    def read_steps(self) -> list[dict[str, Any]]:
        return _parse_steps(_text(self._steps))

    def wait_until_ready(self) -> bool:
        """False if it ends first."""
        while self.page("/readyz") is None:
            if not self.is_alive():
                return False
            time.sleep(0.05)
        return True

    def page(self, path: str) -> str | None:
        with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read().decode() if response.status == 200 else None
        return None


class Agent:
    def __init__(self, program: Path, scratch: Path, logs: Path) -> None:
        self._program, self._scratch, self._logs = program, scratch, logs
        # Why this machine does not let it trace, once that is known.
        self.refusal: str | None = None

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self._program, *arguments], capture_output=True, text=True, env=_environment(), check=False
        )

    def output(self, *arguments: str | Path) -> str:
        result = self.run(*arguments)
        if result.returncode != 0:
            raise Failed(f"`tokenprobe {arguments[0]}` {ending(result.returncode)}: {result.stderr.strip():.300}")
        return result.stdout.strip()

    def replay(self, recording: Path) -> list[dict[str, Any]]:
        return _parse_steps(self.output("replay", recording, "--steps=-", f"--json={os.devnull}"))

    def try_probes(self) -> None:
        """Sets `refusal`, by tracing a process that does nothing."""
        idle = Child(["sleep", "600"], Path(os.devnull), os.environ)
        with closing(idle), closing(self._start(idle, self._scratch / "trial.sock", "wire", "trial")) as tracer:
            # This stands if the check runs out of time.
            self.refusal = "the probes took too long to attach"
            self.refusal = None if tracer.wait_until_ready() else tracer.last_words()

    def _start(self, target: Child, shim_socket: Path, source: str, name: str) -> Tracer:
        log = self._logs / f"agent-{name}.log"
        return Tracer(self._program, target.process.pid, shim_socket, source, self._scratch / name, log)

    @contextmanager
    def tracing(self, server: Server, source: str, name: str) -> Iterator[Tracer]:
        """It takes the place of the server's listener. Its files are whole after the block."""
        server.listener.close()
        with closing(self._start(server, server.listener.path, source, name)) as tracer:
            if not tracer.wait_until_ready():
                raise Failed(f"the agent did not start: {tracer.last_words()}")
            if source == "cupti" and not wait_until(lambda: "shim_connected" in _text(tracer.recording), PATIENCE_S):
                raise Failed(f"the shim did not connect to the agent, which last said: {tracer.last_words()}")
            yield tracer
            if (status := tracer.terminate(15)) != 0:
                raise Failed(f"the agent {ending(status)}: {tracer.last_words()}")


def _parse_steps(lines: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines.splitlines()]


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _environment() -> dict[str, str]:
    """Without settings that would have it trace or export anything else."""
    settings = ("TOKENPROBE_", "OTEL_")
    return {
        name: value
        for name, value in os.environ.items()
        if name == "TOKENPROBE_NVML_PATH" or not name.startswith(settings)
    }
