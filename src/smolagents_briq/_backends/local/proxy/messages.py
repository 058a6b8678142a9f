"""What a request to the proxy asks for, and the HTTP messages that the proxy sends. This module does no I/O."""

from __future__ import annotations

import re

import h11

from .allowlist import Destination, parse_authority

_ABSOLUTE_URL = re.compile(r"http://(?P<authority>[^/?#]*)(?P<path>[^#]*)(?:#.*)?", re.IGNORECASE)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}
_MAX_REASON_CHARS = 1000


class ProxyError(Exception):
    """The request is not carried out. The client gets this status and this text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def route(request: h11.Request) -> tuple[Destination, h11.Request | None]:
    """Where to connect, and the request to send there. A `CONNECT` has none, and gets a tunnel.

    Raises `ProxyError` unless the request names exactly one destination.
    """
    target = request.target.decode("ascii")  # h11 lets nothing else through.
    if request.method == b"CONNECT":
        if any(
            name in (b"content-length", b"transfer-encoding") and value != b"0" for name, value in request.headers
        ):
            raise ProxyError(400, "A CONNECT request has no body.")
        return _destination(target, 443), None
    url = _ABSOLUTE_URL.fullmatch(target)
    if not url:
        raise ProxyError(400, "This is the sandbox's proxy. Send it a whole http:// URL, or CONNECT for HTTPS.")
    destination = _destination(url["authority"], 80)
    path = url["path"] if url["path"].startswith("/") else "/" + url["path"]
    # The URL was checked, so the client's own Host must not select another site on the same server.
    host = str(destination).removesuffix(":80").encode()
    headers = [(b"Host", host), *_end_to_end(request, also_without=b"host")]
    return destination, h11.Request(method=request.method, target=path, headers=headers)


def forwarded(response: h11.Response) -> h11.Response:
    return h11.Response(status_code=response.status_code, reason=response.reason, headers=_end_to_end(response))


def error_response(error: ProxyError) -> tuple[h11.Response, bytes]:
    """The text is also the reason phrase, because that is all that most clients show of a failed `CONNECT`."""
    body = f"{error}\n".encode()
    reason = re.sub(r"[^ -~]", "?", str(error))[:_MAX_REASON_CHARS]
    headers = [
        ("Content-Type", "text/plain; charset=utf-8"),
        ("Content-Length", str(len(body))),
        ("Connection", "close"),
    ]
    return h11.Response(status_code=error.status, reason=reason, headers=headers), body


def _destination(authority: str, default_port: int) -> Destination:
    try:
        host, port = parse_authority(authority)
    except ValueError as error:
        raise ProxyError(400, f"The sandbox's proxy cannot use the host of this request: {error}.") from None
    return Destination(host, port or default_port)


def _end_to_end(message: h11.Request | h11.Response, also_without: bytes = b"") -> list[tuple[bytes, bytes]]:
    """The headers to pass on. Each connection carries one exchange, so that each request is checked."""
    dropped = {*_HOP_BY_HOP, also_without}
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")  # With both, the next reader could find a second message in the body.
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]
    return [*kept, (b"Connection", b"close")]
