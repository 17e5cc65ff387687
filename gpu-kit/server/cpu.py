"""The CPU, for rehearsals. Work has ended when its call returns, so the loops differ only in their scheduling."""

import time
from collections.abc import Callable

import torch

from server.device import Device, Fetch, Mark
from server.truth import Loop


class Cpu:
    def __init__(self) -> None:
        self.name = "CPU"
        self.place = torch.device("cpu")
        self.dtype = torch.float32
        self.model_shape = {
            "num_hidden_layers": 4,
            "hidden_size": 128,
            "intermediate_size": 512,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 1024,
        }

    def settle(self) -> None:
        pass

    def mark(self) -> Mark:
        now = time.monotonic_ns()
        return lambda: now

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def fetch(self, tokens: torch.Tensor, loop: Loop) -> Fetch:
        result = tokens.tolist(), self.mark()
        return lambda: result

    def foreign_bytes(self) -> int | None:
        return None


def open_device() -> Device:
    return Cpu()
