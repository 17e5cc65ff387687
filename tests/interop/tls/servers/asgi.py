"""Streams `max_tokens` tokens from uvicorn. Arguments: event loop, port, certificate, key.

It listens first, and loads OpenSSL only when a connection waits. With `upstream`, it first calls that port.
"""

import json
import select
import socket
import sys

loop, port, certificate, key = sys.argv[1:]
listener = socket.create_server(("127.0.0.1", int(port)), backlog=1024)
select.select([listener], [], [])

import asyncio
import ssl

import uvicorn


async def call_out(request):
    context = ssl.create_default_context(cafile=certificate)
    reader, writer = await asyncio.open_connection("127.0.0.1", request["upstream"], ssl=context)
    body = json.dumps({"model": "outgoing", "max_tokens": 3}).encode()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    await reader.readuntil(b"[DONE]")
    writer.close()


async def app(_, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    request = json.loads(body)
    if "upstream" in request:
        await call_out(request)
    left = asyncio.ensure_future(receive())

    async def event(data):
        await send({"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for _ in range(request["max_tokens"]):
        await asyncio.sleep(request.get("pause_ms", 0) / 1000)
        if left.done():
            return
        await event(b'{"choices":[{"index":0,"delta":{"content":"a"}}]}')
    await event(b'{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}')
    await event(b"[DONE]")
    await send({"type": "http.response.body"})


config = uvicorn.Config(
    app,
    loop=loop,
    lifespan="off",
    log_level="error",
    timeout_keep_alive=600,
    ssl_certfile=certificate,
    ssl_keyfile=key,
)
uvicorn.Server(config).run([listener])
