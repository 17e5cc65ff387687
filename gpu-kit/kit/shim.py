"""The agent's side of the shim's socket (version 1 of abi/src/shim.rs), which needs no eBPF and keeps every record."""

import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from kit.schedule import Failed, wait_until

HELLO = struct.Struct("=4sIq")
RECORD = struct.Struct("=Q2I3Q")
# The shim looks for an agent every second, and takes two to notice that a profiler has its records.
PATIENCE_S = 6

PASSIVE_REASONS = {
    1: "its level is unknown",
    2: "it found no CUPTI; set TOKENPROBE_CUPTI_PATH",
    3: "CUPTI lacks a function",
    4: "it refuses CUPTI version {}",
    5: "another profiler holds CUPTI",
    6: "CUPTI returned error {}",
    7: "CUPTI has shut down",
    8: "a profiler took its records",
    9: "CUPTI kept all its buffers",
    10: "it panicked",
}


class Kind(IntEnum):
    TRACING = 1
    PASSIVE = 2
    DEVICE = 3
    SUBMITTED = 4
    KERNEL_SUBMITTED = 5
    GRAPH = 6
    KERNEL = 7
    COPY_TO_HOST = 8
    DROPPED = 9
    FLUSHED = 10


WORK = (Kind.GRAPH, Kind.KERNEL, Kind.COPY_TO_HOST)


class Record(NamedTuple):
    arrived_ns: int
    kind: int
    correlation: int
    stream: int
    # Also the time of a submission or a flush, and the count of dropped records.
    start: int
    end: int
    detail: int


@dataclass
class Capture:
    # Whole records, with their time of arrival.
    chunks: list[tuple[int, bytes]] = field(default_factory=list)

    def __iter__(self) -> Iterator[Record]:
        return (Record(arrived, *fields) for arrived, data in self.chunks for fields in RECORD.iter_unpack(data))

    def to_bytes(self) -> bytes:
        return b"".join(data for _, data in self.chunks)

    def tally(self) -> "Tally":
        counts: Counter[str] = Counter()
        for _, data in self.chunks:
            for kind, _, _, start, end, _ in RECORD.iter_unpack(data):
                if kind in WORK:
                    counts["timed" if start and end else "untimed"] += 1
                elif kind == Kind.DROPPED:
                    counts["dropped"] += start
        return Tally(counts["timed"], counts["untimed"], counts["dropped"])


class Tally(NamedTuple):
    timed: int
    untimed: int
    dropped: int


class Listener:
    """Keeps one server's shim tracing, and discards its records unless they are being captured."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cupti_version: int | None = None
        # Why the shim has stopped tracing, which is for good.
        self.passive: str | None = None
        self._flushed_ns = 0
        self._capture: Capture | None = None
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def open(self) -> None:
        if self._thread:
            return
        self.path.unlink(missing_ok=True)
        door = socket.socket(socket.AF_UNIX)
        door.bind(str(self.path))
        door.listen()
        door.settimeout(0.1)
        self._closing.clear()
        self._thread = threading.Thread(target=self._accept, args=[door], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._thread = self.cupti_version = None
        self.path.unlink(missing_ok=True)

    def require_tracing(self) -> None:
        self.open()
        if not wait_until(lambda: self.cupti_version or self.passive, PATIENCE_S):
            raise Failed("the shim did not connect; the server's log has its side")
        if self.passive:
            raise Failed(f"the shim is passive: {self.passive}")

    @contextmanager
    def capture(self) -> Iterator[Capture]:
        """It is whole after the block, unless the shim has gone passive or its records are stuck."""
        self._capture = Capture()
        try:
            yield self._capture
            ended_ns = time.monotonic_ns()
            wait_until(lambda: self._flushed_ns > ended_ns or self.passive, 1)
        finally:
            self._capture = None

    def _accept(self, door: socket.socket) -> None:
        with door:
            while not self._closing.is_set():
                with suppress(OSError), door.accept()[0] as connection:
                    self._read(connection)

    def _read(self, connection: socket.socket) -> None:
        connection.settimeout(PATIENCE_S)
        # The shim is in this time namespace, so its clock needs no correction.
        if not connection.recv(HELLO.size).startswith(HELLO.pack(b"TKPS", 1, 0)[:8]):
            self.passive = "it speaks another protocol than this kit"
            return
        connection.sendall(b"W")
        connection.settimeout(0.1)
        unread = b""
        while not self._closing.is_set():
            with suppress(TimeoutError):
                if not (received := connection.recv(1 << 20)):
                    return
                unread += received
                whole = len(unread) - len(unread) % RECORD.size
                self._take(unread[:whole])
                unread = unread[whole:]

    def _take(self, data: bytes) -> None:
        if capture := self._capture:
            capture.chunks.append((time.monotonic_ns(), data))
        for kind, first, second, start, _, _ in RECORD.iter_unpack(data):
            if kind == Kind.FLUSHED:
                self._flushed_ns = start
            elif kind == Kind.TRACING:
                self.cupti_version = second
            elif kind == Kind.PASSIVE:
                self.passive = PASSIVE_REASONS.get(first, f"reason {first}").format(second)
