"""Web servers on loopback, and a resolver that knows only their names, so that a test can reach nothing else."""

import _socket
import contextlib
import hashlib
import http.server
import ipaddress
import os
import socket
import socketserver
import ssl
import threading
from urllib.parse import unquote

import pytest


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves the site's folder. `/redirect/URL` redirects, and a POST gets the digest of its body."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, site):
        super().__init__(request, address, site, directory=site.folder)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        if self.path.startswith("/redirect/"):
            self.reply(302, b"", Location=unquote(self.path.removeprefix("/redirect/")))
        else:
            super().do_GET()

    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        if "Transfer-Encoding" in self.headers:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200, hashlib.sha256(body).hexdigest().encode())

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Site(http.server.ThreadingHTTPServer):
    """`requests` has the path and headers of each request, and `connections` counts what was accepted."""

    request_queue_size = 128

    def __init__(self, folder, certificate=None, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.port, self.requests, self.connections = folder, self.server_address[1], [], 0
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def server_bind(self):
        self.socket.bind(self.server_address)  # The base class would look up its own name.
        self.server_address = self.socket.getsockname()

    def verify_request(self, request, address):
        self.connections += 1
        return True

    def handle_error(self, request, address):
        pass


def raw_site(handle, certificate=None):
    """A site that hands each connection's socket to the function."""
    handler = type("Raw", (socketserver.BaseRequestHandler,), {"handle": lambda self: handle(self.request)})
    return Site(None, certificate, handler)


class Resolver:
    """Every name under .test is 127.0.0.1, unless `answers` has a list of successive answers for it.

    It also stands between every socket and any address that is not loopback. Such an address is noted in
    `diverted`, and the connection goes to the port on loopback that `ports` gives for it, or else is refused.
    """

    def __init__(self):
        self.answers, self.lookups, self.diverted, self.ports = {}, [], [], {}

    def __call__(self, host, port, family=0, type=0, proto=0, flags=0):
        host = host.decode() if isinstance(host, bytes) else host
        try:
            addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            self.lookups.append(host)
            default = ["127.0.0.1"] if host.endswith(".test") else []
            addresses = self.answers[host].pop(0) if host in self.answers else default
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", (each, port, 0, 0))
            if ":" in each
            else (socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port))
            for each in addresses
        ]

    def divert(self, connection, address):
        if connection.family == socket.AF_UNIX or ipaddress.ip_address(address[0]).is_loopback:
            return address
        self.diverted.append(address[:2])
        if connection.family != socket.AF_INET or address[1] not in self.ports:
            raise ConnectionRefusedError("No server of the tests' listens there.")
        return "127.0.0.1", self.ports[address[1]]


@contextlib.contextmanager
def substituted_resolver():
    """This machine's own proxy is left out too."""
    with pytest.MonkeyPatch.context() as patch:
        resolver, connect = Resolver(), _socket.socket.connect
        patch.setattr(socket, "getaddrinfo", resolver)
        patch.setattr(socket.socket, "connect", lambda self, address: connect(self, resolver.divert(self, address)))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        yield resolver
