"""Continuous batching. A step reads one new prompt, or else decodes a token for every running request."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal, NoReturn

from server.device import Device
from server.model import Model
from server.truth import PROMPT_LENGTHS, SLOTS, Loop, Times


@dataclass(eq=False)
class Request:
    prompt: bytes
    max_tokens: int
    launched_tokens: int = 0


@dataclass(frozen=True)
class Result:
    kind: Literal["prefill", "decode"]
    times: Times
    # A request, the index of its new token, and that token's id.
    tokens: list[tuple[Request, int, int]]


class Engine:
    """Belongs to one thread. Others reach it through `inbox`, whose jobs run between steps."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.waiting: deque[Request] = deque()
        self.deliver: Callable[[Result], object] = lambda _: None
        self._model = Model(device)
        self._loop: Loop = "eager"
        self._replay: Callable[[], None] | None = None
        self._running: dict[int, Request] = {}
        self._in_flight: deque[Callable[[], Result]] = deque()
        self.waiting.extend(Request(bytes(length), max_tokens=3) for length in PROMPT_LENGTHS)
        self.drain()

    def switch(self, loop: Loop) -> None:
        self.drain()
        # Not at the start, so that the eager loop can be measured even if a capture fails.
        if loop != "eager" and self._replay is None:
            self._replay = self.device.capture(self._model.decode)
            self._replay()
        self._loop = loop
        self.device.settle()

    def run(self) -> NoReturn:
        while True:
            self.advance()

    def advance(self) -> None:
        """Waits for work if there is none, and runs one step."""
        while self._is_idle() or not self.inbox.empty():
            self.inbox.get()()
        self._step()

    def drain(self) -> None:
        while not self._is_idle():
            self._step()

    def _is_idle(self) -> bool:
        return not (self.waiting or self._running or self._in_flight)

    def _step(self) -> None:
        left_in_flight = 0
        if self.waiting or self._running:
            self._in_flight.append(self._launch())
            left_in_flight = 1 if self._loop == "overlapped" else 0
        while len(self._in_flight) > left_in_flight:
            self.deliver(self._in_flight.popleft()())

    def _launch(self) -> Callable[[], Result]:
        """Queues a step, and gives what waits for it."""
        kind: Literal["prefill", "decode"]
        launched_ns, started = time.monotonic_ns(), self.device.mark()
        if self.waiting and len(self._running) < SLOTS:
            kind, slots = "prefill", [min(set(range(SLOTS)) - self._running.keys())]
            self._running[slots[0]] = self.waiting.popleft()
            self._model.prefill(slots[0], self._running[slots[0]].prompt)
        else:
            kind, slots = "decode", list(self._running)
            (self._replay if self._replay and self._loop != "eager" else self._model.decode)()
        ended, fetch = self.device.mark(), self.device.fetch(self._model.tokens, self._loop)
        queued_ns = time.monotonic_ns()
        batch = [(slot, *self._count_token(slot)) for slot in slots]

        def wait() -> Result:
            ids, ready = fetch()
            times = Times(launched_ns, queued_ns, time.monotonic_ns(), started(), ended(), ready())
            return Result(kind, times, [(request, index, ids[slot]) for slot, request, index in batch])

        return wait

    def _count_token(self, slot: int) -> tuple[Request, int]:
        request = self._running[slot]
        request.launched_tokens += 1
        if request.launched_tokens == request.max_tokens:
            del self._running[slot]
        return request, request.launched_tokens - 1
