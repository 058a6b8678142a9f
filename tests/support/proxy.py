"""The proxy on its own, with no sandbox, for tests that send it raw bytes."""

import contextlib
import socket
import ssl

import anyio

from smolagents_briq._backends.allowlist import Allowlist
from smolagents_briq._backends.local.proxy.server import Proxy
from support.helpers import PATIENCE


@contextlib.asynccontextmanager
async def proxy_for(site, *entries, hidden=(), secrets=None):
    """Gives a function that opens a connection to the proxy and sends some text, with the site's port for PORT.

    The function's `proxy` is the proxy, and its `events` are the details of what that has recorded.
    """
    allowlist = Allowlist(entries or [f"*.ok.test:{site.port}", f"127.0.0.1:{site.port}"])

    async def send(text):
        stream = await streams.enter_async_context(await anyio.connect_tcp(*listener.getsockname()))
        await stream.send(text.replace("PORT", str(site.port)).encode())
        return stream

    send.proxy, send.events = Proxy(allowlist, "box", hidden, secrets or {}), []
    with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(PATIENCE):
        async with contextlib.AsyncExitStack() as streams, anyio.create_task_group() as tasks:
            tasks.start_soon(send.proxy.serve, listener, lambda kind, **details: send.events.append(details))
            yield send
            tasks.cancel_scope.cancel()


def head(line, *headers, host="other.test"):
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""])


async def everything(stream):
    async with stream:
        return b"".join([chunk async for chunk in stream]).decode()


def client_hello(name):
    """The first record that Python's TLS client sends."""
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


GET = head("GET http://a.ok.test:PORT/page")
CONNECT = head("CONNECT a.ok.test:PORT")
