"""A device for the kit's server that computes on the CPU and makes a GPU's calls into the libcuda double.

The real shim and the real uprobes then have something to see, so the checks that need a GPU can be rehearsed.
"""

import ctypes
import os
from collections.abc import Callable

import torch

from server.cpu import Cpu
from server.device import Device, Fetch, Mark
from server.truth import Loop

KERNEL_NS = 100_000
GRAPH_NS = 15_000_000


class Simulated(Cpu):
    def __init__(self) -> None:
        super().__init__()
        self.name = "Simulated GPU"
        self._cuda = ctypes.CDLL(os.environ["LIBCUDA_DOUBLE"])
        self._call("cuInit", 0)
        self._stream, self._side_stream = self._create("cuStreamCreate", 0), self._create("cuStreamCreate", 0)
        self._events = [self._create("cuEventCreate", 0) for _ in range(3)]
        torch.nn.modules.module.register_module_forward_hook(lambda *_: self._kernel(KERNEL_NS))
        if os.environ.get("CRASH_AT_LEVEL") == os.environ.get("TOKENPROBE_SHIM_LEVEL", "off"):
            os.abort()

    def settle(self) -> None:
        self._call("cuCtxSynchronize")

    def mark(self) -> Mark:
        self._kernel(1)
        return self._end_of_last_work()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        self._call("cuStreamBeginCapture_v2", self._stream, 0)
        work()
        graph = ctypes.c_uint64()
        self._call("cuStreamEndCapture", self._stream, ctypes.addressof(graph))

        def replay() -> None:
            self._call("cudaDoubleNextDuration", GRAPH_NS)
            self._call("cuGraphLaunch", graph.value, self._stream)

        return replay

    def fetch(self, tokens: torch.Tensor, loop: Loop) -> Fetch:
        stream = self._side_stream if loop == "overlapped" else self._stream
        if loop == "overlapped":
            self._call("cuEventRecord", self._events[2], self._stream)
            self._call("cuStreamWaitEvent", stream, self._events[2], 0)
        self._call("cuMemcpyDtoHAsync_v2", 0, 0, tokens.nbytes, stream)
        result = tokens.tolist(), self._end_of_last_work()
        if loop == "eager":
            self._call("cuStreamSynchronize", stream)
            return lambda: result

        self._events[:2] = self._events[1::-1]
        self._call("cuEventRecord", copied := self._events[0], stream)

        def wait() -> tuple[list[int], Mark]:
            self._call("cuEventSynchronize", copied)
            return result

        return wait

    def _kernel(self, nanos: int) -> None:
        self._call("cudaDoubleNextDuration", nanos)
        self._call("cuLaunchKernel", 0, 1, 1, 1, 1, 1, 1, 0, self._stream, 0, 0)

    def _end_of_last_work(self) -> Mark:
        work = (ctypes.c_uint64 * 3)()
        self._call("cudaDoubleLastWork", ctypes.addressof(work))
        return lambda: int(work[2])

    def _create(self, function: str, flags: int) -> int:
        handle = ctypes.c_uint64()
        self._call(function, ctypes.addressof(handle), flags)
        return handle.value

    def _call(self, function: str, *arguments: int) -> None:
        assert getattr(self._cuda, function)(*map(ctypes.c_uint64, arguments)) == 0, function


def open_device() -> Device:
    return Simulated()
