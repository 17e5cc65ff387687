"""An NVIDIA GPU. Each loop takes its result off the device in the way of one family of real servers."""

import itertools
import time
from collections.abc import Callable

import torch

from server.device import Device, Fetch, Mark
from server.truth import SLOTS, Loop


class Cuda:
    def __init__(self) -> None:
        self.name: str = torch.cuda.get_device_name()
        self.place = torch.device("cuda", torch.cuda.current_device())
        self.dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        # The layers of Llama 3.2 1B. Its steps are short, so a fixed cost weighs more than in most deployments.
        self.model_shape = {
            "num_hidden_layers": 16,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 32_000,
        }
        self._side_stream = torch.cuda.Stream()
        self._buffers = itertools.cycle([self._new_buffers(), self._new_buffers()])
        self.settle()

    def _new_buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        on_device = torch.zeros(SLOTS, dtype=torch.long, device=self.place)
        return on_device, torch.zeros(SLOTS, dtype=torch.long, device="cpu", pin_memory=True)

    def settle(self) -> None:
        torch.cuda.synchronize()
        _, self._origin_ns, self._origin = min((_bracket_event() for _ in range(16)), key=lambda bracket: bracket[0])

    def mark(self) -> Mark:
        return self._time_of(_record_event())

    def _time_of(self, event: torch.cuda.Event) -> Mark:
        return lambda: self._origin_ns + round(self._origin.elapsed_time(event) * 1e6)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # cuBLAS sets itself up for each stream on first use, which it may not do during a capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                work()
        torch.cuda.current_stream().wait_stream(stream)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            work()
        replay: Callable[[], None] = graph.replay
        return replay

    def fetch(self, tokens: torch.Tensor, loop: Loop) -> Fetch:
        if loop == "eager":
            # As transformers does: a copy to pageable memory, and a wait for the stream.
            ready = self.mark()
            ids = tokens.tolist()
            return lambda: (ids, ready)

        snapshot, pinned = next(self._buffers)
        if loop == "graph":
            pinned.copy_(tokens, non_blocking=True)
            copied = _record_event()
        else:
            # As vLLM and SGLang do. The next step overwrites `tokens` while the side stream copies.
            snapshot.copy_(tokens)
            self._side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._side_stream):
                pinned.copy_(snapshot, non_blocking=True)
                copied = _record_event()

        def wait() -> tuple[list[int], Mark]:
            copied.synchronize()
            return pinned.tolist(), self._time_of(copied)

        return wait

    def foreign_bytes(self) -> int | None:
        free, total = torch.cuda.mem_get_info()
        return int(total - free - torch.cuda.memory_reserved())


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _bracket_event() -> tuple[int, int, torch.cuda.Event]:
    """An event on the idle device, after the width and the middle of the stretch of host time that holds it."""
    before = time.monotonic_ns()
    event = _record_event()
    event.synchronize()
    after = time.monotonic_ns()
    return after - before, (before + after) // 2, event


def open_device() -> Device:
    if not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} finds no GPU here; `--device cpu` rehearses the kit without one")
    return Cuda()
