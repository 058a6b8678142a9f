"""The host's side: it checks that this machine has what the warden needs, and writes the warden's policy."""

from __future__ import annotations

import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from ....._errors import SetupError
from ....._guest.trees import remove_tree
from ....protocol import GUEST_FOLDERS, PACKAGE
from .. import system
from ..plan import PROXY_PORT, Command, Plan, descriptor_with
from . import proc_files
from .policy import Policy

_WARDEN = Path(__file__).with_name("__main__.py")
_MAX_NEW_PROCESSES = 1024
_ABI_RENAME, _ABI_UNIX_SOCKETS = 2, 9  # The Landlock ABI that first has each feature.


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
            raise SetupError(
                "Landlock is not enabled in this kernel (see `lsm=` on its command line), or a container's seccomp "
                "profile hides it. gVisor has none."
            )
        if self._abi < _ABI_RENAME:
            raise SetupError(
                f"This kernel has Landlock ABI {self._abi}, under which no program can move a file to another "
                f"folder. The sandbox needs ABI {_ABI_RENAME}, from Linux 5.19."
            )
        if not has_seccomp:
            raise SetupError("The Landlock sandbox needs the seccomp of Linux 5.19, which this kernel lacks.")
        # With no user namespace, the cap counts all of the user's threads, even those in other containers.
        machine_threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        self.max_processes = machine_threads + _MAX_NEW_PROCESSES

    def command(self, plan: Plan, files: ExitStack) -> Command:
        system.check_access(plan)
        folder = plan.make_folder()
        try:
            policy = self._write_policy(plan, folder, files)
            descriptors = [descriptor_with(json.dumps(policy._asdict()).encode(), files)]
        except BaseException:
            remove_tree(folder)
            raise
        descriptors += [policy.guest_ruleset, policy.warden_ruleset]
        if plan.proxy:
            descriptors.append(plan.proxy.fileno())
        argv = [sys.executable, "-I", "-S", str(_WARDEN), str(descriptors[0])]
        return Command(argv, {"LANG": "C.UTF-8"}, descriptors, folder)

    def _write_policy(self, plan: Plan, folder: Path, files: ExitStack) -> Policy:
        from . import rulesets, syscalls  # Their libraries are installed only on Linux.

        root, ours = folder / "sandbox", folder / "smolagents-briq"
        root.mkdir()
        readable = [*system.readable_paths(plan), "/etc/localtime", *_gather_imports(plan, ours)]
        for path, text in plan.trust_files(ours).items():
            Path(path).write_text(text)
        writable = [str(root), *map(os.path.realpath, plan.writable)]
        given = [*writable, *map(os.path.realpath, plan.readable)]
        made_up_files = system.made_up_files(plan, root / "home", socket.gethostname(), os.getuid(), os.getgid())
        has_proxy = plan.proxy is not None
        placeholders = self._abi < _ABI_UNIX_SOCKETS or has_proxy
        program = syscalls.compile_filter(
            self._abi, network=plan.network, proxy=has_proxy, placeholders=placeholders
        )
        guest_ruleset = files.enter_context(rulesets.for_guest(self._abi, readable, writable, plan.network))
        warden_ruleset = files.enter_context(rulesets.for_warden(self._abi, writable, str(folder)))
        return Policy(
            argv=[plan.interpreter.executable, str(ours / "_guest" / "__main__.py"), *plan.arguments],
            variables=plan.environment(root, [str(ours / "packages")], ours),
            folder=str(folder),
            root=str(root),
            writable=writable,
            given=given,
            made_up_files=made_up_files | proc_files.made_up_files(given),
            network=plan.network,
            proxy=plan.proxy.fileno() if plan.proxy else None,
            proxy_port=PROXY_PORT,
            uses_placeholders=placeholders,
            guest_ruleset=guest_ruleset.fileno(),
            warden_ruleset=warden_ruleset.fileno(),
            filter_program=program.hex(),
            filter_flags=syscalls.FILTER_FLAGS,
            numbers=syscalls.numbers(),
        )


def _gather_imports(plan: Plan, ours: Path) -> list[str]:
    """Link to them from a folder that holds nothing else, as Python must list it. Returns what must be readable."""
    links = {name: str(PACKAGE / name) for name in GUEST_FOLDERS}
    links |= {f"packages/{name}": path for name, path in plan.interpreter.loose_packages.items()}
    links["packages/_briq_retry.py"] = str(_WARDEN.with_name("retry_interrupted.py"))
    (ours / "packages").mkdir(parents=True)
    for name, target in links.items():
        (ours / name).symlink_to(target)
    (ours / "packages" / "_briq_retry.pth").write_text("import _briq_retry; _briq_retry.install()\n")
    return [str(ours), *links.values()]
