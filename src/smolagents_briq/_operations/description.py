"""The text that tells a model about its sandbox. It does no I/O, and the same facts give the same text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from .._backends.conditions import Conditions
from .._backends.protocol import ARCHIVE_SUFFIXES
from .._core.session import Session
from .inventory import Inventory

_NAME_CHARS = 48
_LIST_CHARS = 420
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)(?:$|[\s\[<>=!~@;])", re.ASCII)


def describe(
    session: Session,
    conditions: Conditions,
    inventory: Inventory | None,
    *,
    installed: Sequence[str],
    timeout: float,
    concurrency: int,
) -> str:
    version = f" {inventory.python}" if inventory else ""
    lines = [
        f"Your code runs in a sandbox, in plain Python{version}. It can import any installed module, the whole "
        "standard library included, and run shell commands. Variables and files last between steps.",
        f"- {packages(inventory, installed)} {installing(conditions)}",
        f"- {network(conditions)}",
        f"- {_limits(conditions, inventory, timeout, session.limits.output_chars)}",
        f"- Up to {concurrency} tool calls run at once, if you make them from threads."
        if concurrency > 1
        else "- Tool calls run one at a time.",
    ]
    if conditions.preloaded:
        lines.append(f"- Already loaded, so quick to import: {_listing(conditions.preloaded)}.")
    if conditions.mounts:
        mounts = [_quote(f"{name}/") for name in conditions.mounts]
        lines.append(f"- Read-only folders in the working folder: {_listing(mounts)}.")
    if inventory:
        lines.append(f"- {_files(session, conditions, inventory)}")
    if conditions.secrets:
        lines.append(f"- {_secrets(conditions)}")
    return session.redact("\n".join(lines))


def packages(inventory: Inventory | None, installed: Sequence[str]) -> str:
    """Of a requirement it gives only the name, since a URL may hold a password."""
    matches = [_REQUIREMENT.match(spec) for spec in installed]
    asked_for = [match[1] for match in matches if match and not match[1].endswith(ARCHIVE_SUFFIXES)]
    names = list(dict.fromkeys([*asked_for, *(inventory.modules if inventory else ())]))
    return f"Installed packages include {_listing(names)}." if names else "It has the standard library."


def installing(conditions: Conditions) -> str:
    if conditions.network == "closed":
        return "The code cannot install more."
    if conditions.network == "open" or _reaches_every_host(conditions):
        return "`%pip install NAME` adds more."
    if conditions.network == "listed":
        return "The code cannot install more, unless a package index is among its hosts."
    return "`%pip install NAME` adds more, if there is a network."


def network(conditions: Conditions) -> str:
    if conditions.network == "closed":
        return "The sandbox's network is closed, so the code can reach no host outside it."
    if conditions.network == "open":
        return "The network is open."
    if conditions.network == "unknown":
        return "The network is whatever the sandbox's machine has."
    hosts = [re.sub(r"^\*(?::(\d+))?$", _every_host, host) for host in conditions.hosts]
    return f"The network reaches only these, over HTTP and HTTPS: {_listing(hosts)}."


def _every_host(entry: re.Match[str]) -> str:
    return f"any public host on port {entry[1]}" if entry[1] else "any public host"


def _reaches_every_host(conditions: Conditions) -> bool:
    return not {"*", "*:443"}.isdisjoint(conditions.hosts)


def _limits(conditions: Conditions, inventory: Inventory | None, timeout: float, output_chars: int) -> str:
    parts = [f"{timeout:g} s and {output_chars:,} characters of output for each step"]
    if conditions.memory_mb:
        parts.append(f"{conditions.memory_mb:,} MiB of memory for each process")
    elif inventory:
        parts.append(f"the machine's {inventory.memory_mb:,} MiB of memory")
    if conditions.total_memory_mb:
        parts.append(f"{conditions.total_memory_mb:,} MiB for all of them")
    if conditions.disk_mb:
        parts.append(f"{conditions.disk_mb:,} MiB of files")
    if conditions.cpu_seconds:
        parts.append(f"{conditions.cpu_seconds:g} s of CPU time for all steps together")
    return f"Limits: {'; '.join(parts)}."


def _files(session: Session, conditions: Conditions, inventory: Inventory) -> str:
    names = [name for name in inventory.names if name.removesuffix("/") not in conditions.mounts]
    if not names:
        return f"The working folder {'has nothing else' if conditions.mounts else 'is empty'}."
    quoted = [_quote(session.redact(name)) for name in names]  # A secret is hidden before it can be cut in two.
    return f"In the working folder: {_listing(quoted, unseen=inventory.name_count - len(inventory.names))}."


def _secrets(conditions: Conditions) -> str:
    names = [
        f"{name} (works only in headers of HTTPS requests to {_listing(hosts)})" if hosts else name
        for name, hosts in conditions.secrets.items()
    ]
    return f"Secrets in os.environ, never to be printed: {_listing(names)}."


def _quote(name: str) -> str:
    """The name as a literal on one line, so that it cannot pass for a sentence of ours."""
    kept = name[:_NAME_CHARS]
    while len(repr(kept)) > _NAME_CHARS + 2:
        kept = kept[:-1]
    return repr(kept) if kept == name else f"{kept!r}..."


def _listing(items: Iterable[str], unseen: int = 0) -> str:
    """As many as fit in a short list, and the number of the others."""
    shown: list[str] = []
    length = 0
    for item in items:
        length += len(item) + 2
        if shown and length > _LIST_CHARS:
            unseen += 1
        else:
            shown.append(item)
    return ", ".join(shown) + (f" and {unseen:,} more" if unseen > 0 else "")
