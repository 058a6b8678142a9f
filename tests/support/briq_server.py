"""The stand-in's cloud behind a loopback HTTP server: briq's REST listing, and the SDK for other processes."""

import dataclasses
import functools
import json
import os
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from support.fake_briq import BriqError, ExecResult

KEY = "briq-test-key"


class BriqServer(ThreadingHTTPServer):
    """Serves one cloud while its `with` block lasts."""

    def __init__(self, cloud):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cloud = cloud
        self.other_rows = []  # listed beside the cloud's own sandboxes
        self.answer = None  # a status, headers and a body to give in place of the listing
        self.paths = []
        self.environment = {
            "BRIQ_API_URL": f"http://127.0.0.1:{self.server_port}",
            "BRIQ_API_KEY": KEY,
            "NO_PROXY": "127.0.0.1",
            # There is no TLS here, and loading a bundle of certificates would be most of a listing's time.
            "SSL_CERT_FILE": "",
            "SSL_CERT_DIR": os.path.dirname(__file__),
        }

    def __enter__(self):
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])
        self._thread.start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self._thread.join()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.answer:
            return self._send(*self.server.answer)
        try:
            if self.headers["authorization"] != f"Bearer {KEY}":
                raise BriqError("auth", "Invalid API key", status=401)
            if self.path != "/v1/briqs":
                raise BriqError("not_found", "No such route", status=404)
            rows = self.server.other_rows + self.server.cloud.request("list", {}, self.server.cloud.listing)
        except BriqError as error:
            self._send(
                error.status or 502, {}, json.dumps({"error": {"code": error.code, "message": error.message}})
            )
        else:
            self._send(200, {}, json.dumps({"briqs": rows, "costLine": ""}))

    def do_POST(self):
        """One call of an `HttpBriq`. This route is the stand-in's own, not briq's."""
        sandbox_id, method, args, options = json.loads(self.rfile.read(int(self.headers["content-length"])))
        client = self.server.cloud.client()
        try:
            result = getattr(client.sandbox(sandbox_id) if sandbox_id else client, method)(*args, **options)
        except BriqError as error:
            return self._send(400, {}, json.dumps(vars(error)))
        self._send(200, {}, json.dumps(dataclasses.asdict(result) if method == "exec" else result and result.id))

    def _send(self, status, headers, body):
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body.encode())}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *details):
        """Nothing is printed."""


class HttpBriq:
    """The SDK's client, for a process other than the one that holds the cloud."""

    def __init__(self):
        self._http = httpx.Client(base_url=os.environ["BRIQ_API_URL"], timeout=90)

    def create_sandbox(self, **options):
        return self._handle(self._call(None, "create_sandbox", **options))

    def sandbox(self, id):
        return self._handle(self._call(None, "sandbox", id))

    def close(self):
        self._http.close()

    def _handle(self, id):
        call = functools.partial(self._call, id)
        return types.SimpleNamespace(
            id=id,
            exec=lambda *args, **options: ExecResult(**call("exec", *args, **options)),
            destroy=lambda: call("destroy"),
        )

    def _call(self, id, method, *args, **options):
        response = self._http.post("/sdk", json=[id, method, args, options])
        if response.is_error:
            raise BriqError(**response.json())
        return response.json()
