"""The proxy's server on both event loops, with raw bytes that no ordinary client or server would send."""

import contextlib
import hashlib
import socket
import socketserver
import threading

import anyio
import pytest

from smolagents_briq._backends.local.proxy import relay, server
from smolagents_briq._backends.local.proxy.allowlist import Allowlist
from smolagents_briq._backends.local.proxy.gateway import Gateway
from support.helpers import PATIENCE, require_isolation, run_script, until
from support.web import Site, substituted_resolver

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def resolver():
    with substituted_resolver() as resolver:
        yield resolver


@pytest.fixture
def site(tmp_path):
    (tmp_path / "page").write_text("hello")
    with Site(tmp_path) as site:
        yield site


def raw_site(handle):
    handler = type("Raw", (socketserver.BaseRequestHandler,), {"handle": lambda self: handle(self.request)})
    return Site(None, handler=handler)


@contextlib.asynccontextmanager
async def proxy_for(site, *entries, secrets=()):
    """Gives a function that opens a connection to the proxy and sends some text, with the site's port for PORT."""
    allowlist = Allowlist(entries or [f"*.ok.test:{site.port}", f"127.0.0.1:{site.port}"])

    async def send(text):
        stream = await streams.enter_async_context(await anyio.connect_tcp(*listener.getsockname()))
        await stream.send(text.replace("PORT", str(site.port)).encode())
        return stream

    with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(PATIENCE):
        async with contextlib.AsyncExitStack() as streams, anyio.create_task_group() as tasks:
            tasks.start_soon(server.Proxy(allowlist, "box", secrets).serve, listener)
            yield send
            tasks.cancel_scope.cancel()


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: other.test", *headers, "", ""])


async def everything(stream):
    async with stream:
        return b"".join([chunk async for chunk in stream]).decode()


GET = head("GET http://a.ok.test:PORT/page")
CONNECT = head("CONNECT a.ok.test:PORT")


async def test_a_second_request_on_a_connection_is_not_carried(site):
    async with proxy_for(site) as send:
        response = await everything(await send(GET + head("GET http://other.test:PORT/second")))
    assert response.startswith("HTTP/1.1 200") and response.endswith("hello") and "Connection: close" in response
    assert [(path, headers["Host"]) for path, headers in site.requests] == [("/page", f"a.ok.test:{site.port}")]


async def test_a_tunnel_carries_early_data_and_a_half_close():
    with raw_site(lambda peer: peer.sendall(peer.makefile("rb").read().upper())) as site:
        async with proxy_for(site) as send:
            stream = await send(CONNECT + "early")
            await stream.send_eof()
            assert await everything(stream) == "HTTP/1.1 200 Connection established\r\n\r\nEARLY"


async def test_a_body_that_waits_for_100_continue_arrives(site):
    async with proxy_for(site) as send:
        stream = await send(head("POST http://a.ok.test:PORT/", "Expect: 100-continue", "Content-Length: 4"))
        assert (await stream.receive()).startswith(b"HTTP/1.1 100")
        await stream.send(b"body")
        assert (await everything(stream)).endswith(hashlib.sha256(b"body").hexdigest())


async def test_an_unlisted_name_is_not_even_looked_up_and_is_logged_once(site, resolver, caplog):
    async with proxy_for(site, secrets=["Hunter2"]) as send:
        for line in ("CONNECT Hunter2.test:PORT", "HEAD http://hunter2.test:PORT/?private"):
            status = (await everything(await send(head(line)))).splitlines()[0]
            assert status.startswith("HTTP/1.1 403") and f"may use only: *.ok.test:{site.port}" in status
    assert resolver.lookups == [] and site.connections == 0
    assert caplog.messages == [f"Sandbox box: The connection to ***.test:{site.port} was refused: it is not on the sandbox's list of hosts."]  # fmt: skip


async def test_the_code_cannot_flood_the_log(site, caplog):
    async with proxy_for(site) as send:
        for number in range(110):
            assert "403" in await everything(await send(head(f"CONNECT n{number}.test:PORT")))
    assert len(caplog.messages) == 100


async def test_a_name_that_leads_to_an_unlisted_private_address_is_refused(site):
    async with proxy_for(site, f"a.ok.test:{site.port}") as send:
        assert f"leads to 127.0.0.1:{site.port}, which is not public" in await everything(await send(CONNECT))
    assert site.connections == 0


async def test_the_address_that_was_checked_is_the_one_used(site, resolver):
    resolver.answers["a.ok.test"] = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]
    with socket.create_server(("127.0.0.2", site.port)) as unlisted:
        async with proxy_for(site) as send:
            assert (await everything(await send(GET))).endswith("hello")
            assert resolver.lookups == ["a.ok.test"]
            assert (await everything(await send(GET))).startswith("HTTP/1.1 403")
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()


async def test_a_failure_to_connect_is_told_apart_from_a_refusal(site, resolver):
    resolver.answers["a.ok.test"] = [[]]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        async with proxy_for(site, address, f"a.ok.test:{site.port}") as send:
            assert "502 a.ok.test is allowed, but its name was not resolved" in await everything(await send(GET))
            assert f"502 {address} is allowed, but could not be reached" in await everything(await send(head(f"CONNECT {address}")))  # fmt: skip


async def test_lookups_that_were_given_up_still_count_until_they_end(site, resolver, monkeypatch):
    monkeypatch.setattr(server, "MAX_LOOKUPS", 2)
    started, may_end = [], threading.Event()

    def stalled(*arguments, **options):
        started.append(threading.current_thread())
        may_end.wait(PATIENCE)
        return resolver(*arguments, **options)

    async with proxy_for(site) as send:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", stalled)
            patch.setattr(server, "LOOKUP_TIMEOUT", 0.05)
            for _ in range(5):
                assert "the lookup timed out" in await everything(await send(CONNECT))
        assert len(started) == 2
        may_end.set()
        assert (await everything(await send(GET))).endswith("hello")


def test_a_lookup_that_never_ends_does_not_delay_the_hosts_exit():
    script = """
        import socket, threading
        from smolagents_briq import BriqExecutor
        from support.helpers import local_backend
        asked = threading.Event()
        socket.getaddrinfo = lambda *arguments, **options: (asked.set(), threading.Event().wait())
        with BriqExecutor(backend=local_backend(network=["slow.test"])) as executor:
            executor("import socket; s = socket.create_connection(('127.0.0.1', 3128))")
            executor("s.send(b'CONNECT slow.test:443 HTTP/1.0' + bytes([13, 10]) * 2)")
            print(asked.wait(30))
    """
    require_isolation()
    assert run_script(script) == ("True\n", "")


async def test_a_fault_in_the_host_ends_only_one_request(site, resolver, caplog):
    resolver.answers["b.ok.test"] = []  # With no answer left, the lookup raises IndexError.
    async with proxy_for(site) as send:
        assert (await everything(await send(head("CONNECT b.ok.test:PORT")))).startswith("HTTP/1.1 500")
        assert (await everything(await send(GET))).endswith("hello")
    assert "IndexError" in caplog.text


@pytest.mark.parametrize(
    ("text", "status"),
    [("\x16\x03\x01\r\n\r\n", 400), (head("GET /"), 400), ("GET / HTTP/1.1\r\nX: " + "x" * 2**18, 431), ("GET", 408)],
    ids=["not HTTP", "not for a proxy", "endless", "unfinished"],
)  # fmt: skip
async def test_a_bad_request_gets_an_error_and_the_proxy_goes_on(site, monkeypatch, text, status):
    async with proxy_for(site) as send:
        with monkeypatch.context() as patch:
            if status == 408:
                patch.setattr(server, "REQUEST_TIMEOUT", 0.01)
            assert (await everything(await send(text))).startswith(f"HTTP/1.1 {status}")
        assert (await everything(await send(GET))).endswith("hello")


@pytest.mark.parametrize(
    ("answer", "ending"),
    [
        (b"", "did not send an HTTP response.\n"),
        (b"SSH-2.0\r\n\r\n", "did not send an HTTP response.\n"),
        (b"HTTP/1.1 101 Switching\r\nUpgrade: x\r\n\r\n", "did not send an HTTP response.\n"),
        (b"HTTP/1.0 200 OK\r\n\r\nwhole", "whole\r\n0\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n", "cut\r\n"),
    ],
)
async def test_a_broken_response_never_looks_whole(answer, ending):
    with raw_site(lambda peer: (peer.recv(2**16), peer.sendall(answer))) as site:
        async with proxy_for(site) as send:
            assert (await everything(await send(GET))).endswith(ending)


async def test_connections_are_bounded_and_a_closed_one_frees_its_slot(site, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    async with proxy_for(site) as send:
        tunnels = [await send(CONNECT), await send(CONNECT)]
        assert all([b" 200 " in await each.receive() for each in tunnels])
        with monkeypatch.context() as patch:
            patch.setattr(server, "QUEUE_TIMEOUT", 0.01)
            assert "503 The sandbox already has 2 connections open" in await everything(await send(GET))
        waiting = await send(GET)
        await tunnels[0].aclose()
        assert (await everything(waiting)).endswith("hello")


@pytest.mark.parametrize("request_head", [GET, CONNECT], ids=["plain", "tunnel"])
async def test_a_client_that_gives_up_on_a_silent_server_frees_its_slot(monkeypatch, request_head):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(relay, "LINGER", 0.2)
    done = threading.Event()
    with raw_site(lambda peer: done.wait(PATIENCE)) as site:
        async with proxy_for(site) as send:
            first = await send(request_head)
            await until(lambda: site.connections == 1)
            await first.aclose()
            assert b" 200 " in await (await send(CONNECT)).receive()
        done.set()


async def test_what_a_server_does_not_read_is_not_piled_up_in_the_host():
    done, sent = threading.Event(), 0
    with raw_site(lambda peer: done.wait(PATIENCE)) as site:
        async with proxy_for(site) as send:
            stream = await send(CONNECT + "x" * 2**18)
            while sent < 200:
                with anyio.move_on_after(0.2) as blocked:
                    await stream.send(bytes(2**20))
                if blocked.cancelled_caught:
                    break
                sent += 1
        done.set()
    assert sent < 100


@pytest.mark.parametrize("is_closed_first", [True, False])
async def test_the_gateway_of_a_sandbox_that_never_started_keeps_no_socket(is_closed_first):
    gateway = Gateway(Allowlist(["a.test"]), "box", [])
    if is_closed_first:
        gateway.close()
    with anyio.fail_after(PATIENCE):
        await gateway.serve()
    gateway.close()
    assert gateway.guest_end.fileno() == -1


async def test_cancelling_the_proxy_closes_both_ends():
    closed = threading.Event()
    with raw_site(lambda peer: (peer.recv(1), closed.set())) as site:
        with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(PATIENCE):
            async with await anyio.connect_tcp(*listener.getsockname()) as stream:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(server.Proxy(Allowlist([f"127.0.0.1:{site.port}"]), "box").serve, listener)
                    await stream.send(head(f"CONNECT 127.0.0.1:{site.port}").encode())
                    assert b" 200 " in await stream.receive()
                    tasks.cancel_scope.cancel()
                assert await everything(stream) == ""
        await until(closed.is_set)
