"""NVIDIA's tritonclient on one connection. It obeys a line of JSON at a time, and answers with what it received."""

import json
import queue
import sys
import time
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

client = triton.InferenceServerClient(f"127.0.0.1:{sys.argv[1]}")
responses: queue.Queue[tuple[Any, Any]] = queue.Queue()


def inputs(request: dict[str, Any]) -> list[Any]:
    prompt = triton.InferInput("text_input", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([b"hunter2 " * request["prompt"]], dtype=object))
    length = triton.InferInput("max_tokens", [1], "INT32")
    length.set_data_from_numpy(np.array([request["tokens"]], dtype=np.int32))
    return [prompt, length]


def start_stream(headers: dict[str, str], compression: str | None) -> None:
    client.start_stream(
        lambda result, error: responses.put((result, error)), headers=headers, compression_algorithm=compression
    )


def stream(requests: list[dict[str, Any]], wait_for: int) -> dict[str, float]:
    """Sends them all at once, and gives each id's time to its first response."""
    sent, first = {}, dict[str, float]()
    for request in requests:
        sent[request["id"]] = time.monotonic()
        client.async_stream_infer(
            request["model"],
            inputs(request),
            request_id=request["id"],
            enable_empty_final_response=request.get("empty_final", False),
        )
    for _ in range(wait_for):
        result, _ = responses.get(timeout=100)
        if result:
            its_id = result.get_response().id
            first.setdefault(its_id, time.monotonic() - sent[its_id])
    return first


def infer(request: dict[str, Any], headers: dict[str, str]) -> int | None:
    try:
        result = client.infer(request["model"], inputs(request), request_id=request["id"], headers=headers)
    except InferenceServerException:
        return None
    return int(result.as_numpy("num_output_tokens")[0])


ORDERS: dict[str, Any] = {
    "start_stream": start_stream,
    "stream": stream,
    "stop_stream": client.stop_stream,
    "infer": infer,
}
for line in sys.stdin:
    order, *arguments = json.loads(line)
    print(json.dumps(ORDERS[order](*arguments)), flush=True)
