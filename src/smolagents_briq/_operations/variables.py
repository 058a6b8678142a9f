"""Values on the host's side: encoding and decoding off the event loop, and sending variables."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

from .._concurrency.threads import in_thread
from .._core.session import Session
from .._errors import ProtocolError
from .._wire.messages import Request
from .._wire.parsing import Buffer, Malformed
from .._wire.values.decoder import Decoder
from .._wire.values.encoder import Encoder
from .._wire.values.format import Allowance, Unsendable
from .packages import need_of_module

_INLINE_BYTES = 4096


async def decode(data: Buffer, allowance: Allowance) -> Any:
    """Raises `ProtocolError`, or `ImportError` if the host lacks the value's library."""
    try:
        if len(data) <= _INLINE_BYTES and not allowance.rich:  # a small image can be slow to inflate
            return Decoder(allowance).decode(data)
        return await in_thread(Decoder(allowance).decode, data)
    except Malformed as error:
        raise ProtocolError(f"The sandbox sent a value that is not allowed: {error}.") from None


def encode(value: object, name: str, limit: int) -> tuple[bytes, list[list[str]]]:
    """The value's bytes, and the packages that the sandbox needs for it."""
    encoder = Encoder(Allowance(size=limit))
    try:
        return encoder.encode(value, name), [need_of_module(module) for module in sorted(encoder.modules)]
    except Unsendable as error:
        raise ValueError(str(error)) from None


async def send_variables(session: Session, variables: Mapping[str, Any]) -> None:
    if not variables:
        return
    digests, request = await in_thread(_changes, dict(variables), dict(session.variables), session)
    changed = request.args["sizes"].keys()
    if changed:
        for name in changed & session.variables.keys():
            session.variables[name] = ""  # unknown, until the reply says that it has arrived
        reply = await session.request(request)
        if reply.failure == "install":
            raise session.install_error(reply)
        if reply.status != "ok":
            raise ValueError(f"The sandbox could not take {', '.join(changed)}: {session.detail(reply.result)}")
    session.variables.update(digests)
    session.resets = (session.resets | digests.keys()) - changed


def _changes(variables: dict[str, Any], known: dict[str, str], session: Session) -> tuple[dict[str, str], Request]:
    limits = session.limits
    digests, changed, needs = {}, {}, []
    for name, value in variables.items():
        if not isinstance(name, str):
            raise ValueError(f"A variable's name must be a str, not {name!r}.")
        data, its_needs = encode(value, f"The variable {name}", limits.transfer_bytes)
        digests[name] = hashlib.sha256(data).hexdigest()
        if digests[name] != known.get(name):
            changed[name] = data
            needs += its_needs
    sizes = {name: len(data) for name, data in changed.items()}
    if sum(sizes.values()) > limits.transfer_bytes:
        raise ValueError(
            f"The variables take {sum(sizes.values()):,} bytes, over the limit of {limits.transfer_bytes:,} "
            "(transfer_bytes). Send them one by one."
        )
    timeout = limits.transfer_timeout + (limits.install_timeout if needs else 0)
    return digests, Request("variables", {"sizes": sizes, "needs": needs}, timeout, body=b"".join(changed.values()))
