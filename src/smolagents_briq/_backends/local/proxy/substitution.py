"""Putting the values of secrets into the requests to one destination. This module does no I/O."""

from __future__ import annotations

import base64
import binascii
import re
from collections.abc import Mapping

import h11

from ...allowlist import Destination
from ...variables import Secret, placeholder
from . import messages
from .masking import Mask, echoes
from .messages import ProxyError

_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+={0,2})", re.IGNORECASE)
_URLS = (b"host", b"origin", b"referer")  # Servers keep these in their logs.
_MAX_FILLED_BYTES = 2**15  # The search for the echo of Basic credentials slows with their length.


class Substitution:
    """The secrets that may go to a destination, by the names of their variables."""

    def __init__(self, secrets: Mapping[str, Secret], destination: Destination) -> None:
        self._destination = destination
        self._values = {
            name: (placeholder(name).encode(), secret.value.encode())
            for name, secret in secrets.items()
            if secret.hosts.lists(destination)
        }
        # A server may show what it was sent earlier, or under another name, so every secret is always masked.
        # Of two that have one value, the one that works here comes last, and gives the placeholder.
        self._echoes: dict[bytes, bytes] = {}
        for name in [*secrets, *self._values]:
            self._echoes |= echoes(secrets[name].value, placeholder(name))

    def apply(self, request: h11.Request) -> tuple[h11.Request, Mask, set[str]]:
        """What to send, the mask for its response, and which secrets went in. Raises `ProxyError` or `Refusal`."""
        used: set[str] = set()
        swaps, room = dict(self._echoes), _MAX_FILLED_BYTES

        def fill(text: bytes) -> bytes:
            nonlocal room
            for name, (stand_in, value) in self._values.items():
                if count := text.count(stand_in):
                    room -= len(text) + count * len(value)
                    if room < 0:
                        raise ProxyError(431, "The headers that hold secrets are too long for the sandbox's proxy.")
                    used.add(name)
                    text = text.replace(stand_in, value)
            return text

        headers = [(b"Accept-Encoding", b"identity")]
        given = messages.decrypted_headers(request, self._destination)
        for name, value in messages.without(given, b"accept-encoding"):
            if basic := _BASIC.fullmatch(value):
                credentials = _decode(basic[2])
                if (filled := fill(credentials)) != credentials:
                    token = base64.b64encode(filled)
                    swaps[token], value = basic[2], basic[1] + token
            elif name.lower() not in _URLS:
                value = fill(value)
            headers.append((name, value))
        return h11.Request(method=request.method, target=request.target, headers=headers), Mask(swaps), used


def _decode(token: bytes) -> bytes:
    try:
        return base64.b64decode(token + b"==")
    except binascii.Error:
        return b""
