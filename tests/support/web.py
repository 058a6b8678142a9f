"""Web servers on loopback, and a resolver that knows only their names, so that a test can reach nothing else."""

import contextlib
import hashlib
import http.server
import ipaddress
import socket
import ssl
import threading
from urllib.parse import unquote

import pytest


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves the site's folder. `/redirect/URL` redirects, and a POST gets the digest of its body."""

    protocol_version = "HTTP/1.1"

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


class Resolver:
    """Every name under .test is 127.0.0.1, unless `answers` has a list of successive answers for it."""

    def __init__(self):
        self.answers, self.lookups = {}, []
        self._real = socket.getaddrinfo

    def __call__(self, host, port, *args, **kwargs):
        host = host.decode() if isinstance(host, bytes) else host
        try:
            addresses = [str(ipaddress.ip_address(host))]
        except ValueError:
            self.lookups.append(host)
            default = ["127.0.0.1"] if host.endswith(".test") else []
            addresses = self.answers[host].pop(0) if host in self.answers else default
        if not addresses:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        assert all(ipaddress.ip_address(each).is_loopback for each in addresses)
        return [found for each in addresses for found in self._real(each, port, *args, **kwargs)]


@contextlib.contextmanager
def substituted_resolver():
    with pytest.MonkeyPatch.context() as patch:
        resolver = Resolver()
        patch.setattr(socket, "getaddrinfo", resolver)
        yield resolver
