"""The HTTP side, on a thread of its own: a streamed /v1/completions, and the controls. Its one client is the kit."""

import asyncio
import http.client
import io
import json
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Any, TextIO

from server.controls import CONTROLS
from server.engine import Engine, Request, Result
from server.truth import CONTEXT, Step, Token

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
)


@dataclass(frozen=True)
class Stream:
    trace_id: str
    writer: asyncio.StreamWriter


class Front:
    def __init__(self, engine: Engine, truth: TextIO) -> None:
        self._engine, self._truth = engine, truth
        self._streams: dict[Request, Stream] = {}

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._engine.deliver = lambda result: loop.call_soon_threadsafe(self._write_step, result)
        server = await asyncio.start_server(self._answer, sock=listener)
        await server.serve_forever()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            first_line, rest = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n", 1)
            path, headers = first_line.split()[1].decode(), http.client.parse_headers(io.BytesIO(rest))
            body = json.loads(await reader.readexactly(int(headers["Content-Length"])))
            if path == "/v1/completions":
                self._begin_stream(body, Stream(headers["traceparent"].split("-")[1], writer))
            else:
                _reply(writer, "200 OK", await self._control(path.removeprefix("/control/"), body))
        except Exception as error:  # noqa: BLE001 - it is the answer
            traceback.print_exc()
            _reply(writer, "500 Internal Server Error", repr(error))

    def _begin_stream(self, body: dict[str, Any], stream: Stream) -> None:
        request = Request(body["prompt"].encode(), body["max_tokens"])
        if not 0 < len(request.prompt) < len(request.prompt) + request.max_tokens <= CONTEXT:
            raise ValueError(f"the prompt and the reply each need a token, and may have {CONTEXT} together")
        self._streams[request] = stream
        stream.writer.write(STREAM_HEAD)
        self._engine.inbox.put(lambda: self._engine.waiting.append(request))

    async def _control(self, name: str, arguments: dict[str, Any]) -> object:
        """Its answer queues behind the steps that ended before it, so their truth is in the file by then."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[object] = loop.create_future()

        def job() -> None:
            try:
                loop.call_soon_threadsafe(answer.set_result, CONTROLS[name](self._engine, **arguments))
            except Exception as error:  # noqa: BLE001 - it is the answer
                loop.call_soon_threadsafe(answer.set_exception, error)

        self._engine.inbox.put(job)
        result = await answer
        self._truth.flush()
        return result

    def _write_step(self, result: Result) -> None:
        tokens = [self._write_token(*token) for token in result.tokens]
        self._truth.write(Step(result.kind, result.times, tokens).to_line())

    def _write_token(self, request: Request, index: int, token_id: int) -> Token:
        stream, is_last = self._streams[request], index + 1 == request.max_tokens
        event = {
            "id": f"cmpl-{stream.trace_id}",
            "object": "text_completion",
            "model": "random-llama",
            "choices": [{"index": 0, "text": f" t{token_id}", "finish_reason": "length" if is_last else None}],
        }
        data = _chunk(f"data: {json.dumps(event)}\n\n")
        if is_last:
            data += _chunk("data: [DONE]\n\n") + _chunk("")
        token = Token(stream.trace_id, index, time.monotonic_ns())
        if not stream.writer.is_closing():
            stream.writer.write(data)
        if is_last:
            self._streams.pop(request).writer.close()
        return token


def _chunk(text: str) -> bytes:
    return f"{len(text):x}\r\n{text}\r\n".encode()


def _reply(writer: asyncio.StreamWriter, status: str, value: object) -> None:
    body = json.dumps(value)
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode())
    writer.close()
