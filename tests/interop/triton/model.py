"""Models for Triton's Python back end, with the tensors of its vLLM and TensorRT-LLM back ends.

Each says `max_tokens` words. `marked` flags its last word as final, as vLLM's back end does; `unmarked` follows it with
an empty final response, as TensorRT-LLM's does; `whole` is not decoupled, and says them all at once.
"""

import threading
import time
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def words(request: Any, count: int) -> Any:
    prompt = triton.get_input_tensor_by_name(request, "text_input").as_numpy()[0]
    outputs = {
        "text_output": np.array([b" hunter2" * count], dtype=object),
        "num_input_tokens": np.array([len(prompt.split())], dtype=np.uint32),
        "num_output_tokens": np.array([count], dtype=np.uint32),
    }
    return triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])


def length(request: Any) -> int:
    return int(triton.get_input_tensor_by_name(request, "max_tokens").as_numpy()[0])


def refusal() -> Any:
    return triton.InferenceResponse(error=triton.TritonError("cannot continue hunter2"))


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.name = args["model_name"]

    def execute(self, requests: list[Any]) -> list[Any] | None:
        if self.name == "whole":
            return [words(it, length(it)) if length(it) else refusal() for it in requests]
        for request in requests:
            threading.Thread(target=self.stream, args=[request, request.get_response_sender()]).start()
        return None

    def stream(self, request: Any, sender: Any) -> None:
        if not length(request):
            sender.send(refusal(), flags=FINAL)
            return
        for left in reversed(range(length(request))):
            time.sleep(0.01)
            if sender.is_cancelled():
                break
            if left == 0 and self.name == "marked":
                sender.send(words(request, 1), flags=FINAL)
                return
            sender.send(words(request, 1))
        sender.send(flags=FINAL)
