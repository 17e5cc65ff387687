"""The kit's model computes Llama, and does so in a way that a CUDA graph can hold."""

import unittest

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from server.cpu import Cpu
from server.model import Model
from server.truth import CONTEXT


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves([args, kwargs, result]) if isinstance(leaf, torch.Tensor)]
        self.seen.append((str(function), [(tensor.device.type, tensor.shape) for tensor in tensors]))
        return result


class ModelTest(unittest.TestCase):
    def test_slots_at_different_positions_decode_what_llama_does_without_a_cache(self):
        torch.manual_seed(0)
        model, texts = Model(Cpu()), {}
        for slot, prompt in [(3, b"a long first prompt"), (0, b"short"), (3, b"slot reused")]:
            model.prefill(slot, prompt)
            texts[slot] = (len(prompt), [*prompt, int(model.tokens[slot])])
            for _ in range(5):
                model.decode()
                for running, (_, ids) in texts.items():
                    ids.append(int(model.tokens[running]))
        for length, ids in texts.values():
            expected = model.llama(torch.tensor([ids[:-1]]), use_cache=False).logits[0].argmax(dim=-1)
            self.assertEqual(ids[length:], expected[length - 1 :].tolist())

    def test_a_free_slot_stays_inside_the_cache(self):
        model = Model(Cpu())
        model.prefill(0, bytes(CONTEXT - 1))
        for _ in range(3):
            model.decode()
        self.assertEqual(int(model._positions[0]), CONTEXT - 1)

    def test_every_decode_step_is_the_same_operations_and_none_touches_the_host(self):
        # Tensors on this device have no values, so reading one raises.
        device = Cpu()
        device.place, device.dtype = torch.device("meta"), torch.bfloat16
        model = Model(device)
        with Operations() as first:
            model.decode()
        with Operations() as prefill:
            model.prefill(1, b"prompt")
        with Operations() as second:
            model.decode()
        self.assertEqual(first.seen, second.seen)
        self.assertEqual({place for _, tensors in first.seen for place, _ in tensors}, {"meta"})
        on_host = [name for name, tensors in prefill.seen if any(place == "cpu" for place, _ in tensors)]
        self.assertEqual(on_host, ["aten.lift_fresh.default", "aten._to_copy.default"])
