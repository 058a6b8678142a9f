"""The host's side: it checks that this machine has what the warden needs, and writes the warden's policy."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ....._errors import SetupError
from ....protocol import GUEST_FOLDERS, PACKAGE
from .. import system
from ..plan import PROXY_PORT, Command, Plan, descriptor_with
from .policy import ABI_RENAME, Policy

_WARDEN = Path(__file__).with_name("__main__.py")
_MAX_NEW_PROCESSES = 1024


class Landlock:
    """Runs the guest below a warden, which confines it."""

    name = "landlock"
    can_mount = False

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise SetupError("Landlock is a part of Linux.")
        import landlockpy
        import seccompy

        from .syscalls import FILTER_FLAGS

        try:
            self._abi = min(landlockpy.abi_version(), landlockpy.flags.LATEST_ABI)
            has_seccomp = seccompy.flag_supported(FILTER_FLAGS)
        except OSError as error:
            raise SetupError(f"Landlock or seccomp cannot be used here ({error}).") from None
        if self._abi == 0:
            raise SetupError("Landlock is not enabled in this kernel, or a container's seccomp profile hides it.")
        if self._abi < ABI_RENAME:
            raise SetupError(
                f"This kernel has Landlock ABI {self._abi}, under which no program can move a file to another "
                f"folder. The sandbox needs ABI {ABI_RENAME}, from Linux 5.19."
            )
        if not has_seccomp:
            raise SetupError("The Landlock sandbox needs the seccomp of Linux 5.19, which this kernel lacks.")
        self._libraries = [str(Path(library.__path__[0]).parent) for library in (landlockpy, seccompy)]
        # With no user namespace, the cap counts all of the user's threads, even those in other containers.
        machine_threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        self.max_processes = machine_threads + _MAX_NEW_PROCESSES

    def command(self, plan: Plan, files: ExitStack) -> Command:
        folder = Path(tempfile.mkdtemp(prefix="smolagents-local-")).resolve()
        root, ours = folder / "sandbox", folder / "smolagents-briq"
        # Python lists the folder that it imports from, so these are gathered in one that holds nothing else.
        links = {name: str(PACKAGE / name) for name in GUEST_FOLDERS}
        links |= {f"packages/{name}": path for name, path in plan.interpreter.loose_packages.items()}
        root.mkdir()
        (ours / "packages").mkdir(parents=True)
        for name, target in links.items():
            (ours / name).symlink_to(target)
        policy = Policy(
            argv=[plan.interpreter.executable, str(ours / "_guest" / "__main__.py"), *plan.arguments],
            variables=plan.environment(root, [str(ours / "packages")]),
            folder=str(folder),
            root=str(root),
            readable=[*system.readable_paths(plan), "/etc/localtime", str(ours), *links.values()],
            writable=[str(root), *map(os.path.realpath, plan.writable)],
            made_up_files=system.made_up_files(plan, root / "home", socket.gethostname(), os.getuid(), os.getgid()),
            network=plan.network,
            proxy=plan.proxy.fileno() if plan.proxy else None,
            proxy_port=PROXY_PORT,
            abi=self._abi,
        )
        descriptors = [descriptor_with(json.dumps(dataclasses.asdict(policy)).encode(), files)]
        if plan.proxy:
            descriptors.append(plan.proxy.fileno())
        argv = [sys.executable, "-I", "-S", str(_WARDEN), str(descriptors[0]), *self._libraries]
        return Command(argv, {"LANG": "C.UTF-8"}, descriptors, folder)
