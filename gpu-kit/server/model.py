"""A Llama with random weights that decodes a fixed batch of slots, each at a position of its own.

All state is in tensors that stay in place, and no step reads the device. So one CUDA graph serves every decode step,
and the next step can be launched before the last one's tokens have reached the host.
"""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from server.device import Device
from server.truth import CONTEXT, SLOTS


class SlotCache:
    """Stands in for transformers' caches, whose rows all share one position. Given a 4D mask, Llama asks no more."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, positions: torch.Tensor) -> None:
        self._keys, self._values, self._positions = keys, values, positions[:, None, :, None]

    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: object) -> tuple[torch.Tensor, ...]:
        places = self._positions.expand_as(key)
        return self._keys[layer].scatter_(2, places, key), self._values[layer].scatter_(2, places, value)


class Model:
    def __init__(self, device: Device) -> None:
        config = LlamaConfig(**device.model_shape, max_position_embeddings=CONTEXT)
        head = config.hidden_size // config.num_attention_heads
        cache_shape = (config.num_hidden_layers, SLOTS, config.num_key_value_heads, CONTEXT, head)
        with device.place:
            # Plain matrix products: the fused kinds of attention may compile a plan for each new shape.
            self.llama = AutoModelForCausalLM.from_config(config, dtype=device.dtype, attn_implementation="eager")
            self._keys = torch.zeros(cache_shape, dtype=device.dtype)
            self._values = torch.zeros(cache_shape, dtype=device.dtype)
            self._places = torch.arange(CONTEXT)
            # Each slot's newest token, and the position that it will take.
            self.tokens = torch.zeros(SLOTS, dtype=torch.long)
            self._positions = torch.zeros(SLOTS, dtype=torch.long)
        self.llama.eval().requires_grad_(False)

    def prefill(self, slot: int, prompt: bytes) -> None:
        row = slice(slot, slot + 1)
        ids = torch.tensor([list(prompt)]).to(self.tokens.device, non_blocking=True)
        self._forward(row, ids, self._places[None, : len(prompt)])
        # Assigning to an element would be a copy from the host, which waits for the step in flight.
        self._positions[row].fill_(len(prompt))

    def decode(self) -> None:
        """Moves every slot on by a token. Those that are free make tokens which nobody reads."""
        self._forward(slice(None), self.tokens[:, None], self._positions[:, None])
        self._positions.add_(1).clamp_(max=CONTEXT - 1)

    def _forward(self, rows: slice, ids: torch.Tensor, positions: torch.Tensor) -> None:
        ahead = self._places > positions[:, None, :, None]
        dtype = self._keys.dtype
        output = self.llama(
            input_ids=ids,
            position_ids=positions,
            attention_mask=torch.zeros_like(ahead, dtype=dtype).masked_fill_(ahead, torch.finfo(dtype).min),
            past_key_values=SlotCache(self._keys[:, rows], self._values[:, rows], positions),
            use_cache=True,
            logits_to_keep=1,
        )
        self.tokens[rows].copy_(output.logits[:, -1].argmax(dim=-1))
