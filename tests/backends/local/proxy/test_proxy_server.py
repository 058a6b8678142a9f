"""The proxy's server on both event loops, with raw bytes that no ordinary client or server would send."""

import hashlib
import socket
import threading
from types import SimpleNamespace

import anyio
import psutil
import pytest

from smolagents_briq._backends.allowlist import Allowlist
from smolagents_briq._backends.local.proxy import hello, outbound, relay, server, slots
from smolagents_briq._backends.local.proxy.gateway import Gateway
from support.helpers import PATIENCE, require_isolation, run_script, until
from support.proxy import CONNECT, GET, client_hello, everything, head, proxy_for
from support.web import Site, raw_site, substituted_resolver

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
    async with proxy_for(site, hidden=["Hunter2"]) as send:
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
    monkeypatch.setattr(outbound, "MAX_LOOKUPS", 2)
    started, may_end = [], threading.Event()

    def stalled(*arguments, **options):
        started.append(threading.current_thread())
        may_end.wait(PATIENCE)
        return resolver(*arguments, **options)

    async with proxy_for(site) as send:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", stalled)
            patch.setattr(outbound, "LOOKUP_TIMEOUT", 0.05)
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
    monkeypatch.setattr(slots, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(slots, "MIN_IDLE", PATIENCE)
    async with proxy_for(site) as send:
        tunnels = [await send(CONNECT), await send(CONNECT)]
        assert all([b" 200 " in await each.receive() for each in tunnels])
        with monkeypatch.context() as patch:
            patch.setattr(slots, "QUEUE_TIMEOUT", 0.01)
            assert "503 The sandbox already has 2 connections open" in await everything(await send(GET))
        waiting = await send(GET)
        await tunnels[0].aclose()
        assert (await everything(waiting)).endswith("hello")


async def test_the_longest_idle_tunnel_gives_way_and_one_that_awaits_an_answer_does_not(monkeypatch):
    monkeypatch.setattr(slots, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(slots, "MIN_IDLE", 0)
    asked, may_answer = threading.Event(), threading.Event()

    def echo(peer):
        while data := peer.recv(100):
            if data == b"slow":
                asked.set()
                may_answer.wait(PATIENCE)
            peer.sendall(data)

    with raw_site(echo) as site:
        async with proxy_for(site) as send:
            waiting, older, newer = tunnels = [await send(CONNECT) for _ in range(3)]
            assert all([b" 200 " in await each.receive() for each in tunnels])
            await waiting.send(b"slow")
            await until(asked.is_set)
            for each in (older, newer):
                await each.send(b"quick")
                assert await each.receive() == b"quick"
            assert b" 200 " in await (await send(CONNECT)).receive()
            assert await everything(older) == ""
            may_answer.set()
            await newer.send(b"again")
            assert (await waiting.receive(), await newer.receive()) == (b"slow", b"again")


async def test_a_host_that_is_short_of_descriptors_gives_a_sandbox_fewer(site, monkeypatch):
    monkeypatch.setattr(slots.resource, "getrlimit", lambda _: (2, 2))
    for name, value in {"_ASSURED_CONNECTIONS": 2, "QUEUE_TIMEOUT": 0.01, "MIN_IDLE": PATIENCE}.items():
        monkeypatch.setattr(slots, name, value)
    async with proxy_for(site) as send:
        assert [(await (await send(CONNECT)).receive())[9:12] for _ in range(3)] == [b"200", b"200", b"503"]


async def test_kept_tunnels_never_take_more_than_half_of_the_hosts_descriptors(monkeypatch):
    monkeypatch.setattr(slots, "_ASSURED_CONNECTIONS", 2)
    monkeypatch.setattr(slots, "MIN_IDLE", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with proxy_for(SimpleNamespace(port=silent.getsockname()[1])) as send:
            half = psutil.Process().num_fds() + 20
            monkeypatch.setattr(slots.resource, "getrlimit", lambda _: (half * 2, half * 2))
            for _ in range(60):
                assert b" 200 " in await (await send(CONNECT)).receive()
            assert 2 < len(send.proxy._slots) <= 10


@pytest.mark.parametrize("request_head", [GET, CONNECT], ids=["plain", "tunnel"])
async def test_a_client_that_gives_up_on_a_silent_server_frees_its_slot(monkeypatch, request_head):
    monkeypatch.setattr(slots, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(slots, "MIN_IDLE", PATIENCE)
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
    gateway = Gateway(Allowlist(["a.test"]), "box", [], {})
    if is_closed_first:
        gateway.close()
    with anyio.fail_after(PATIENCE):
        await gateway.serve(print)
    gateway.close()
    assert gateway.guest_end.fileno() == -1


async def test_cancelling_the_proxy_closes_both_ends():
    closed = threading.Event()
    with raw_site(lambda peer: (peer.recv(1), closed.set())) as site:
        with socket.create_server(("127.0.0.1", 0)) as listener, anyio.fail_after(PATIENCE):
            async with await anyio.connect_tcp(*listener.getsockname()) as stream:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(
                        server.Proxy(Allowlist([f"127.0.0.1:{site.port}"]), "box", [], {}).serve,
                        listener,
                        lambda kind, **details: None,
                    )
                    await stream.send(head(f"CONNECT 127.0.0.1:{site.port}").encode())
                    assert b" 200 " in await stream.receive()
                    tasks.cancel_scope.cancel()
                assert await everything(stream) == ""
        await until(closed.is_set)


def in_small_records(record):
    return b"".join(b"\x16\x03\x01\x00\x01" + bytes([byte]) for byte in record[5:])


@pytest.mark.parametrize(
    ("host", "opening", "refusal"),
    [
        ("a.ok.test", client_hello("A.ok.test"), None),
        ("a.ok.test", in_small_records(client_hello("a.ok.test")), None),
        ("a.ok.test", client_hello(None), None),
        ("127.0.0.1", client_hello("a.ok.test"), None),
        ("a.ok.test", client_hello("other.test"), "other.test:PORT was refused: the TLS hello names it"),
        ("a.ok.test", client_hello("b.ok.test"), "b.ok.test:PORT was refused"),
        ("a.ok.test", in_small_records(client_hello("other.test")), "other.test:PORT was refused"),
        ("127.0.0.1", client_hello("other.test"), "other.test:PORT was refused"),
        ("a.ok.test", b"\x15\x03\x01\x00\x02\x01\x5a" + client_hello("other.test"), "does not start with a hello"),
        ("a.ok.test", b"\x16\x03\x01\x00\x04\x02\0\0\0", "does not start with a hello"),
        ("a.ok.test", b"\x16\x03\x01\x00\x04\x01\0\0\0", "cut short"),
        ("a.ok.test", b"\x16\x03\x01\x00\x00" * 14_000, "does not start with a hello"),
        ("a.ok.test", client_hello("a.ok.testX").replace(b"testX", b"test\0"), "in place of a name"),
    ],
    ids=lambda value: "hello" if isinstance(value, bytes) else value,
)
async def test_a_tls_hello_passes_only_if_it_names_no_other_host(host, opening, refusal):
    received = []
    with raw_site(lambda peer: received.append(peer.makefile("rb").read())) as site:
        async with proxy_for(site) as send:
            stream = await send(head(f"CONNECT {host}:PORT"))
            assert b" 200 " in await stream.receive()
            await stream.send(opening)
            await stream.send_eof()
            answer = await everything(stream)
            await until(lambda: received)
    if refusal:
        assert (answer.encode(), received) == (hello.ACCESS_DENIED, [b""])
        assert refusal.replace("PORT", str(site.port)) in send.proxy.take_notice()
    else:
        assert (answer, received) == ("", [opening])


async def test_a_server_that_speaks_first_is_heard():
    with raw_site(lambda peer: (peer.sendall(b"hello"), peer.recv(1), peer.sendall(b" again"))) as site:
        async with proxy_for(site) as send:
            stream = await send(CONNECT)
            await stream.send_eof()
            assert (await everything(stream)).endswith("\r\n\r\nhello again")


async def test_a_response_loses_the_headers_that_its_connection_names_and_gains_a_via():
    answer = b"HTTP/1.1 103 Hints\r\nConnection: A\r\nA: 1\r\n\r\nHTTP/1.0 204 No\r\nConnection: b\r\nB: 1\r\nVia: 1.1 far\r\n\r\n"  # fmt: skip
    with raw_site(lambda peer: (peer.recv(2**16), peer.sendall(answer))) as site:
        async with proxy_for(site) as send:
            assert (await everything(await send(GET))).splitlines() == [
                *("HTTP/1.1 103 Hints", "Via: 1.1 smolagents-briq", ""),
                *("HTTP/1.1 204 No", "Via: 1.1 far", "Via: 1.0 smolagents-briq", "Connection: close", ""),
            ]


async def test_a_target_that_is_not_ascii_is_percent_encoded_and_a_header_is_left_alone(site):
    async with proxy_for(site) as send:
        assert (await everything(await send(head("GET http://a.ok.test:PORT/page?q=é", "X: é")))).endswith("hello")
    assert [(path, headers["X"].encode("latin-1")) for path, headers in site.requests] == [("/page?q=%C3%A9", "é".encode())]  # fmt: skip


@pytest.mark.parametrize("scheme", ["ws", "http"])
async def test_a_websocket_opens_by_an_absolute_url(scheme):
    def shout(peer):
        reader = peer.makefile("rb")
        request = b"".join(iter(reader.readline, b"\r\n"))
        if request.startswith(b"GET /chat ") and b"Connection: Upgrade\r\nUpgrade: websocket" in request:
            peer.sendall(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst ")
            peer.sendall(reader.read(5).upper())

    with raw_site(shout) as site:
        async with proxy_for(site) as send:
            stream = await send(
                head(f"GET {scheme}://a.ok.test:PORT/chat", "Connection: Upgrade", "Upgrade: WebSocket")
            )
            answer = await stream.receive()
            await stream.send(b"frame")
            assert (answer.decode() + await everything(stream)).endswith("Upgrade: websocket\r\n\r\nfirst FRAME")


async def test_a_declined_websocket_leaves_no_way_to_send_a_second_request(site):
    async with proxy_for(site) as send:
        upgrade = head("GET ws://a.ok.test:PORT/page", "Connection: Upgrade", "Upgrade: websocket")
        assert (await everything(await send(upgrade + head("GET /second")))).endswith("hello")
    assert len(site.requests) == 1


async def test_a_star_reaches_public_hosts_and_nothing_near(site, resolver, monkeypatch, caplog):
    own = [SimpleNamespace(family=socket.AF_INET, address="11.0.1.5", netmask="255.255.255.0")]
    own += [SimpleNamespace(family=socket.AF_INET6, address="2a00::5", netmask="ffff:ffff:ffff:ffff::")]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": own})
    resolver.ports[8080] = site.port
    resolver.answers["far.test"] = [["10.0.0.1", "11.0.0.1"]]
    near = ["127.0.0.1", "10.0.0.1", "192.0.0.100", "11.0.1.5", "11.0.1.6", "2a00::6", "::ffff:11.0.1.6"]
    resolver.answers["near.test"] = [[address] for address in near]
    async with proxy_for(site, "*") as send:
        for host in ("far.test", "11.0.0.1"):
            assert (await everything(await send(head(f"GET http://{host}:8080/page")))).endswith("hello")
        for address in near:
            by_name = await everything(await send(head("GET http://near.test:PORT/page")))
            assert by_name.startswith("HTTP/1.1 403") and address not in by_name
            literal = f"[{address}]" if ":" in address else address
            assert "may use only: any public host" in await everything(await send(head(f"CONNECT {literal}:PORT")))
    assert resolver.diverted == [("11.0.0.1", 8080)] * 2 and site.connections == 2
    assert f"That is 127.0.0.1:{site.port}" in caplog.messages[0]


async def test_each_connection_is_recorded_with_its_verdict(site, resolver):
    resolver.answers["gone.ok.test"] = [[]]
    async with proxy_for(site, hidden=["Hunter2"]) as send:
        for host in ("a.ok.test", "gone.ok.test", "Hunter2.test"):
            await everything(await send(head(f"GET http://{host}:PORT/page")))
    assert send.events == [
        {"host": host, "port": site.port, "allowed": allowed, "secrets": []}
        for host, allowed in [("a.ok.test", True), ("gone.ok.test", True), ("***.test", False)]
    ]
