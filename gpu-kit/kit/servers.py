"""The kit's servers. A start takes seconds, so each lives until a check spoils it."""

import itertools
import json
import os
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Literal

from kit.child import Child, ending
from kit.schedule import Failed, Unavailable, wait_until
from kit.shim import Listener
from server.truth import Loop, Step

# `control` is a second server without the shim, and `late` one at the full level that starts with nobody listening.
Role = Literal["off", "control", "light", "full", "late"]
SHIM_LEVELS: dict[Role, str] = {"light": "light", "full": "full", "late": "full"}
# Starts in a row that may fail before a server is given up.
MAX_STARTS = 2


class Server(Child):
    def __init__(self, role: Role, device: str, shim: Path, scratch: Path, log: Path) -> None:
        self.role = role
        self.listener = Listener(scratch / f"{role}.sock")
        self._truth = scratch / f"{role}.truth"

        search_path = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": ":".join(search_path),
            # A `server.py` in the current folder is not ours.
            "PYTHONSAFEPATH": "1",
            # So that the servers of a pair differ only in the shim.
            "PYTHONHASHSEED": "0",
            "HF_HUB_OFFLINE": "1",
        }
        environment.pop("CUDA_INJECTION64_PATH", None)
        if role in SHIM_LEVELS:
            environment |= {
                "CUDA_INJECTION64_PATH": str(shim),
                "TOKENPROBE_SHIM_LEVEL": SHIM_LEVELS[role],
                "TOKENPROBE_SHIM_SOCKET": str(self.listener.path),
                "TOKENPROBE_SHIM_DEBUG": "1",
            }
            if role != "late":
                self.listener.open()
        # Requests wait in this socket's backlog until the server is up, and are reset if it dies first.
        with socket.create_server(("127.0.0.1", 0)) as door:
            self.port: int = door.getsockname()[1]
            arguments = [f"--device={device}", f"--listener={door.fileno()}", f"--truth={self._truth}"]
            super().__init__([sys.executable, "-m", "server", *arguments], log, environment, [door.fileno()])

    def control(self, name: str, **arguments: object) -> Any:
        """Calls a function of server/controls.py."""
        with self.explaining_death(), closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/control/{name}", json.dumps(arguments))
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            # CUDA's errors can stick to the process.
            self.close()
            raise Failed(f"`{name}` failed in the {self.role} server: {answer:.300}")
        return answer

    @contextmanager
    def explaining_death(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            if not wait_until(lambda: not self.is_alive(), 5):
                raise
            raise Failed(f"the {self.role} server {ending(self.process.returncode)}: {self.last_words()}") from error

    @contextmanager
    def running(self, loop: Loop) -> Iterator[list[Step]]:
        """After the block, the list holds the steps that ran in it."""
        self.control("switch", loop=loop)
        offset = self._truth.stat().st_size
        steps: list[Step] = []
        yield steps
        self.control("switch", loop=loop)
        with self._truth.open() as truth:
            truth.seek(offset)
            steps.extend(map(Step.from_line, truth))

    def close(self) -> None:
        super().close()
        self.listener.close()


class Fleet:
    def __init__(self, device: str, shim: Path, scratch: Path, logs: Path) -> None:
        self._device, self._shim, self._scratch, self._logs = device, shim, scratch, logs
        self.has_gpu = device != "server.cpu"
        self._servers: dict[Role, Server] = {}
        self._starts: Counter[Role] = Counter()
        self._serial = itertools.count(1)
        self._used: set[Server] = set()

    def can_have(self, role: Role) -> bool:
        return self.has_gpu or role not in SHIM_LEVELS

    def start(self, *roles: Role) -> None:
        """Does not wait, so that they load side by side."""
        for role in filter(self.can_have, roles):
            if (known := self._servers.get(role)) and (known.is_alive() or self._starts[role] == MAX_STARTS):
                continue
            if known:
                known.close()
            self._starts[role] += 1
            log = self._logs / f"server-{role}-{next(self._serial)}.log"
            self._servers[role] = Server(role, self._device, self._shim, self._scratch, log)

    def get(self, role: Role) -> Server:
        """A server that is up."""
        if not self.can_have(role):
            raise Unavailable("the shim needs a GPU")
        self.start(role)
        server = self._servers[role]
        if not server.is_alive():
            raise Failed(f"the {role} server does not start: {server.last_words()}")
        server.control("describe")
        self._starts[role] = 0
        # Only now, so that a slow start is not begun again by every check that runs out of time waiting for it.
        self._used.add(server)
        return server

    def get_tracing(self, role: Role) -> Server:
        """A server whose shim, if it has one, is sending records to its listener."""
        server = self.get(role)
        if role in SHIM_LEVELS:
            server.listener.require_tracing()
        return server

    def tidy(self, broke_off: bool) -> None:
        """Replaces the servers that died in a check, or all of them if it broke off, once they have logged their stacks."""
        while self._used:
            server = self._used.pop()
            if broke_off:
                server.process.send_signal(signal.SIGUSR1)
                time.sleep(0.1)
                server.close()
            self.start(server.role)

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
