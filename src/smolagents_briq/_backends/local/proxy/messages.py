"""What a request to the proxy asks for, and the HTTP messages that the proxy sends. This module does no I/O."""

from __future__ import annotations

import re

import h11

from ...allowlist import Destination, parse_authority

Headers = list[tuple[bytes, bytes]]

CLOSE = (b"Connection", b"close")
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_ABSOLUTE_URL = re.compile(r"(?:http|ws)://(?P<authority>[^/?#]*)(?P<path>[^#]*)(?:#.*)?", re.IGNORECASE)
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_FRAMING = {b"content-length", b"transfer-encoding"}
_MAX_REASON_CHARS = 1000


class ProxyError(Exception):
    """The request is not carried out. The client gets this status and this text."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Refusal(Exception):
    """The code may not reach this destination. `private` is more of the reason, for the host's log alone."""

    def __init__(self, destination: Destination, reason: str, private: str = "") -> None:
        super().__init__(f"The connection to {destination} was refused: {reason}.")
        self.destination = destination
        self.private = private


def route(request: h11.Request) -> tuple[Destination, h11.Request | None]:
    """Where to connect, and the request to send there. A `CONNECT` has none, and gets a tunnel.

    Raises `ProxyError` unless the request names exactly one destination.
    """
    target = request.target.decode("ascii")  # h11 lets nothing else through.
    if request.method == b"CONNECT":
        if any(name in _FRAMING and value != b"0" for name, value in request.headers):
            raise ProxyError(400, "A CONNECT request has no body.")
        return _destination(target, 443), None
    url = _ABSOLUTE_URL.fullmatch(target)
    if not url:
        raise ProxyError(400, "This is the sandbox's proxy. Send it a whole http:// URL, or CONNECT for HTTPS.")
    destination = _destination(url["authority"], 80)
    path = url["path"] if url["path"].startswith("/") else "/" + url["path"]
    # The URL was checked, so the client's own Host must not select another site on the same server.
    headers = [(b"Host", str(destination).removesuffix(":80").encode()), *_end_to_end(request)]
    # A connection carries one exchange, since the next may be for another destination.
    headers += _WEBSOCKET if _is_websocket(request) else [CLOSE]
    return destination, h11.Request(method=request.method, target=path, headers=headers)


def decrypted_headers(request: h11.Request, destination: Destination) -> Headers:
    """The headers to pass on from inside a tunnel. Raises `Refusal` if the request is for another site."""
    if request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise ProxyError(400, "A request to the host of a secret names a path, and not a URL or a tunnel.")
    for name, value in request.headers:
        if name == b"host" and (named := _destination(value.decode("latin-1"), destination.port)) != destination:
            raise Refusal(named, f"the Host header names it in a tunnel to {destination}")
    if _is_websocket(request):
        raise ProxyError(501, "The sandbox's proxy carries no WebSocket to the host of a secret. Use HTTPS.")
    return [(b"Host", str(destination).removesuffix(":443").encode()), *_end_to_end(request)]


def response_headers(response: h11.Response | h11.InformationalResponse) -> Headers:
    return _end_to_end(response) + (_WEBSOCKET if response.status_code == 101 else [])


def error_response(error: ProxyError) -> tuple[h11.Response, bytes]:
    """The text is also the reason phrase, because that is all that most clients show of a failed `CONNECT`."""
    body = f"{error}\n".encode()
    reason = re.sub(r"[^ -~]", "?", str(error))[:_MAX_REASON_CHARS]
    headers = [(b"Content-Type", b"text/plain; charset=utf-8"), (b"Content-Length", b"%d" % len(body)), CLOSE]
    return h11.Response(status_code=error.status, reason=reason, headers=headers), body


def escape_request_line(data: bytes) -> bytes:
    """Percent-encode what is not ASCII in the first line. curl sends a query as it was typed, which h11 refuses."""
    line, newline, rest = data.partition(b"\n")
    return re.sub(rb"[\x80-\xff]", lambda byte: b"%%%02X" % ord(byte[0]), line) + newline + rest


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """The items of a header that holds a list, in lower case."""
    values = (value for each, value in headers if each.lower() == name)
    return [item.strip().lower() for value in values for item in value.split(b",") if item.strip()]


def without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _destination(authority: str, default_port: int) -> Destination:
    try:
        host, port = parse_authority(authority)
    except ValueError as error:
        raise ProxyError(400, f"The sandbox's proxy cannot use the host of this request: {error}.") from None
    return Destination(host, port or default_port)


def _is_websocket(request: h11.Request) -> bool:
    """No other upgrade is passed on. HTTP/2, for one, could go on to name another site."""
    return tokens(request.headers.raw_items(), b"upgrade") == [b"websocket"]


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers to pass on, by section 7.6 of RFC 9110, apart from a request's Host."""
    headers = message.headers.raw_items()
    dropped = {*_HOP_BY_HOP, *tokens(headers, b"connection"), b"host"} - _FRAMING
    if tokens(headers, b"transfer-encoding"):
        dropped.add(b"content-length")  # With both, the next reader could find a second message in the body.
    kept = [(name, value) for name, value in headers if name.lower() not in dropped]
    return [*kept, (b"Via", message.http_version + b" smolagents-briq")]
