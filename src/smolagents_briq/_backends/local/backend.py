"""`LocalBackend`, and the checks of its arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ..._errors import SetupError
from ..._limits import Limits, check_count, check_seconds
from ..._wire.messages import PRELOAD
from ..allowlist import Allowlist
from ..conditions import Conditions
from ..variables import HostOnly, Secret, check_variables, placeholder
from .folders import Folder, check_folders
from .settings import Settings

if TYPE_CHECKING:
    from ..protocol import Sandbox
    from .template.template import Template


class LocalBackend:
    """Describes sandboxes on this machine. It holds none, so one can serve any number of executors.

    `python` is the interpreter for the code (by default this one); it needs ipykernel and jupyter-client.
    `network` is a list of the only hosts that the code may reach, where "*" is every public one, or True for
    whatever this machine can.
    `install_network` lets our installer reach the package index, whatever the code may reach. `env` and
    `secret_env` are all of the environment that goes in. Of a `Secret`, only a placeholder does.
    `workdir` is a host folder in which the code works, and `mounts` puts others there by name, read-only.
    `memory_mb` bounds each process's memory, and `total_memory_mb` that of all the code's processes together.
    `cpu_seconds` is the CPU time after which a sandbox is ended. `disk_mb` bounds its own folders, by default to
    `memory_mb`, and if it is given, how much a workdir grows.
    `preload` lists modules that are already imported when a sandbox starts, as a fork of one template process.
    `isolation="auto"` is bubblewrap where that works, and Landlock elsewhere. With `"none"` the code can do
    whatever you can, network included.

    Raises `TypeError` or `ValueError` for a bad argument.
    """

    def __init__(
        self,
        *,
        python: str | os.PathLike[str] | None = None,
        network: bool | Iterable[str] = False,
        install_network: bool = False,
        env: Mapping[str, str] | None = None,
        secret_env: Mapping[str, str | Secret] | None = None,
        isolation: Literal["auto", "bubblewrap", "landlock", "none"] = "bubblewrap",
        memory_mb: int = 2048,
        total_memory_mb: int | None = None,
        cpu_seconds: float | None = None,
        disk_mb: int | None = None,
        workdir: Folder | None = None,
        mounts: Mapping[str, Folder] | None = None,
        preload: Iterable[str] | None = None,
    ) -> None:
        if isolation not in ("auto", "bubblewrap", "landlock", "none"):
            raise ValueError(f"isolation must be 'auto', 'bubblewrap', 'landlock' or 'none', not {isolation!r}")
        if not isinstance(install_network, bool):
            raise TypeError(f"install_network must be True or False, not {install_network!r}")
        if total_memory_mb is not None:
            total_memory_mb = check_count("total_memory_mb", total_memory_mb)
            if sys.platform != "linux":
                raise ValueError("total_memory_mb can be enforced only on Linux.")
        if cpu_seconds is not None:
            cpu_seconds = check_seconds("cpu_seconds", cpu_seconds)
        if disk_mb is not None:
            disk_mb = check_count("disk_mb", disk_mb)
            if isolation == "none":
                raise ValueError("With isolation='none' the code can write anywhere, so disk_mb cannot hold.")
        workdir, mounts = check_folders(workdir, mounts)
        secrets, held = _take_secrets(secret_env)
        plain, held = check_variables(env, held)
        self._secret_env = held | {name: HostOnly(secret.value) for name, secret in secrets.items()}
        hosts = _check_network(network, isolation, [*plain, *held])
        _check_secrets(secrets, hosts)
        self._preload = None if preload is None else _check_preload(preload)
        self._template: Template | None = None
        if preload is not None and os.name == "posix":
            from .template import template  # POSIX only

            self._template = template.Template(list(self._secret_env.values()))
        self._settings = Settings(
            python=sys.executable if python is None else os.fspath(python),
            isolation=isolation,
            network=hosts,
            install_network=install_network,
            memory_mb=check_count("memory_mb", memory_mb),
            total_memory_mb=total_memory_mb,
            cpu_seconds=cpu_seconds,
            disk_mb=disk_mb,
            workdir=workdir,
            mounts=mounts,
            variables=plain | held | ({PRELOAD: " ".join(self._preload)} if self._preload else {}),
            hidden=list(self._secret_env.values()),
            secrets=secrets,
        )

    def __repr__(self) -> str:
        settings = self._settings
        return (
            f"LocalBackend(python={settings.python!r}, network={settings.network}, "
            f"install_network={settings.install_network}, isolation={settings.isolation!r}, "
            f"memory_mb={settings.memory_mb}, total_memory_mb={settings.total_memory_mb}, "
            f"cpu_seconds={settings.cpu_seconds}, disk_mb={settings.disk_mb}, "
            f"workdir={settings.workdir!r}, mounts={settings.mounts}, preload={self._preload})"
        )

    def _conditions(self) -> Conditions:
        settings = self._settings
        hosts = settings.network.entries if isinstance(settings.network, Allowlist) else []
        is_open = settings.network is True or settings.isolation == "none"
        has_own_folder = not settings.workdir and settings.isolation != "none"
        return Conditions(
            network="open" if is_open else "listed" if hosts else "closed",
            hosts=hosts,
            memory_mb=settings.memory_mb,
            total_memory_mb=settings.total_memory_mb,
            disk_mb=settings.disk_mb or (settings.memory_mb if has_own_folder else None),
            cpu_seconds=settings.cpu_seconds,
            confines_files=settings.isolation != "none",
            mounts=list(settings.mounts),
            preloaded=self._preload or (),
            secrets=dict.fromkeys(self._secret_env, ())
            | {name: each.hosts.entries for name, each in settings.secrets.items()},
        )

    def _new_sandbox(self, limits: Limits) -> Sandbox:
        if os.name != "posix":
            raise SetupError("LocalBackend needs Linux or macOS. On Windows, use briq or WSL 2.")
        from .sandbox import LocalSandbox  # POSIX only

        return LocalSandbox(self._settings, self._template)


def _check_preload(preload: object) -> list[str]:
    if isinstance(preload, str | bytes | Mapping) or not isinstance(preload, Iterable):
        raise TypeError(f"preload must be a list of modules' names, such as ['pandas'], not {preload!r}")
    names = list(preload)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"preload names each module by a str, such as 'pandas', not {name!r}")
        if not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"preload takes the names that you would import, such as 'sklearn.svm', not {name!r}")
    return list(dict.fromkeys(names))


def _check_network(network: object, isolation: str, variable_names: list[str]) -> bool | Allowlist:
    if isinstance(network, bool):
        return network
    if isinstance(network, str | bytes | Mapping) or not isinstance(network, Iterable):
        raise TypeError(
            f"network must be True or False, or a list such as ['example.com'], not a {type(network).__name__}"
        )
    allowlist = Allowlist(network)
    if isolation == "none":
        raise ValueError(
            "With isolation='none', nothing can hold the code to a list of hosts. Choose an isolation, or write "
            "network=True."
        )
    if not allowlist.entries:
        return False
    for name in variable_names:
        if name.lower() in ("http_proxy", "https_proxy"):
            raise ValueError(f"With a list of hosts in network, {name} names our own proxy. Do not set it.")
    return allowlist


def _take_secrets(secret_env: Any) -> tuple[dict[str, Secret], Any]:
    """Each `Secret`, and `secret_env` as the code will hold it, which is yet to be checked."""
    if not isinstance(secret_env, Mapping):
        return {}, secret_env
    secrets = {name: value for name, value in secret_env.items() if isinstance(value, Secret)}
    return secrets, {**secret_env, **{name: placeholder(str(name)) for name in secrets}}


def _check_secrets(secrets: dict[str, Secret], network: bool | Allowlist) -> None:
    for name, secret in secrets.items():
        if not isinstance(network, Allowlist):
            raise ValueError(
                f"secret_env[{name!r}] is a Secret, which only the proxy of an isolated sandbox can put into "
                f"requests. Give network a list that allows its hosts, such as network={secret.hosts}."
            )
        for host in secret.hosts.entries:
            if not network.allows_https_to(host):
                raise ValueError(
                    f"secret_env[{name!r}] is for {host!r}, which network does not allow. Add it there."
                )
