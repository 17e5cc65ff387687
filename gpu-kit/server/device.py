"""What the engine needs of the hardware. Each kind is a module with an `open_device` function."""

from collections.abc import Callable
from typing import Protocol

import torch

from server.truth import Loop

# When the device passed a point in its queue. It may be asked only once a later result has been waited for.
Mark = Callable[[], int]
# Waits for a step's token ids, and gives them with the moment at which they reached the host.
Fetch = Callable[[], tuple[list[int], Mark]]


class Device(Protocol):
    name: str
    place: torch.device
    dtype: torch.dtype
    # Arguments of LlamaConfig.
    model_shape: dict[str, int]

    def settle(self) -> None:
        """Waits for all work, and sets the device's clock against the host's."""

    def mark(self) -> Mark: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Gives what repeats `work` with one launch. It may run `work` on the way."""

    def fetch(self, tokens: torch.Tensor, loop: Loop) -> Fetch:
        """Queues the copy to the host. At most one earlier fetch has not been waited for."""

    def foreign_bytes(self) -> int | None:
        """The device's memory that is in use outside PyTorch's allocator, which is where CUPTI's buffers are."""
