"""A backend's `env` and `secret_env`, and the `Secret` whose value stays on the host."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping

from .allowlist import Allowlist


class Secret:
    """A value for `LocalBackend(secret_env=...)` that the code can use, but never holds.

    The code gets a placeholder, which the proxy replaces with the value in the headers of HTTPS requests to
    `hosts`. Those are written as in `network`, which must allow them. Whitespace around the value is dropped.

    Raises `TypeError` or `ValueError` for a bad argument. No error shows the value.
    """

    def __init__(self, value: str, hosts: Iterable[str]) -> None:
        if not isinstance(value, str):
            raise TypeError(f"A Secret's value must be a str, not a {type(value).__name__}")
        self.value = value.strip()  # One that was read from a file ends in a newline.
        if not (self.value and self.value.isprintable()):
            raise ValueError("A Secret's value goes into a header, so it must be one line of text, and not empty.")
        if isinstance(hosts, str | bytes | Mapping) or not isinstance(hosts, Iterable):
            raise TypeError(f"hosts must be a list such as ['api.example.com'], not a {type(hosts).__name__}")
        self.hosts = Allowlist(hosts, "hosts")
        if not self.hosts.entries:
            raise ValueError("A Secret needs the hosts that may get it, such as hosts=['api.example.com'].")
        if self.hosts.public_ports:
            raise ValueError("With '*' in hosts, the code could send the value to anyone. Name the API's hosts.")

    def __repr__(self) -> str:
        return f"Secret('***', hosts={self.hosts})"


class HostOnly(str):
    """A secret's value among the texts that errors and events hide. Not even its digest may go to the guest."""


def placeholder(name: str) -> str:
    """What the code finds in this variable. It follows from the name alone, so it is the same in every sandbox.

    None is the start of another, and no quoting in a URL, a shell or JSON changes one.
    """
    return f"placeholder-{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def check_variables(
    env: Mapping[str, str] | None, secret_env: Mapping[str, str] | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Copies of both. No error shows a value."""
    for argument, variables in (("env", env), ("secret_env", secret_env)):
        if variables is not None and not isinstance(variables, Mapping):
            raise TypeError(f"{argument} must be a mapping of names to values, not a {type(variables).__name__}")
        for name, value in (variables or {}).items():
            if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
                raise ValueError(f"{argument} has a name that is not letters, digits and underscores")
            if isinstance(value, Secret):
                raise ValueError(
                    f"{argument}[{name!r}] is a Secret, which works only in the secret_env of a LocalBackend. "
                    "If the code may read the value, give it as a str in secret_env."
                )
            if not isinstance(value, str):
                raise TypeError(f"{argument}[{name!r}] must be a str, not a {type(value).__name__}")
            if "\0" in value:
                raise ValueError(f"{argument}[{name!r}] holds a NUL, which no environment can")
    plain, secret = dict(env or {}), dict(secret_env or {})
    if both := sorted(plain.keys() & secret.keys()):
        raise ValueError(f"{', '.join(both)} is in both env and secret_env. Keep it in one.")
    return plain, secret
