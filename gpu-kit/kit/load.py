"""Clients that stream completions from a server, and check that each came whole."""

import json
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from kit.servers import Server
from server.truth import PROMPT_LENGTHS, SLOTS


@dataclass(frozen=True)
class Reply:
    trace_id: str
    sent_ns: int


@contextmanager
def mixed_load(server: Server) -> Iterator[list[Reply]]:
    """Keeps the slots busy with requests of uneven lengths, so that prefills interrupt running streams."""
    replies: list[Reply] = []
    stop = threading.Event()

    def client(number: int) -> None:
        choose = random.Random(number)
        while not stop.is_set():
            replies.append(_complete(server, choose.choice(PROMPT_LENGTHS), choose.randint(16, 64)))

    with _clients(server, client):
        try:
            yield replies
        finally:
            stop.set()


def full_batch(server: Server, tokens: int) -> None:
    """One request for each slot, all alike and all at once."""
    with _clients(server, lambda _: _complete(server, PROMPT_LENGTHS[0], tokens)):
        pass


@contextmanager
def _clients(server: Server, client: Callable[[int], object]) -> Iterator[None]:
    pool = ThreadPoolExecutor(SLOTS)
    clients = [pool.submit(client, number) for number in range(SLOTS)]
    # After an error they are not waited for: they end when the server is killed.
    pool.shutdown(wait=False)
    yield
    with server.explaining_death():
        for running in clients:
            running.result()


def _complete(server: Server, prompt_tokens: int, tokens: int) -> Reply:
    trace_id = secrets.token_hex(16)
    headers = {"Content-Type": "application/json", "traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"}
    body = {"model": "random-llama", "prompt": "x" * prompt_tokens, "max_tokens": tokens, "stream": True}
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        sent_ns = time.monotonic_ns()
        connection.request("POST", "/v1/completions", json.dumps(body).encode(), headers)
        received = connection.getresponse().read().count(b"data: {")
    if received != tokens:
        raise HTTPException(f"a reply had {received} tokens, not {tokens}")
    return Reply(trace_id, sent_ns)
