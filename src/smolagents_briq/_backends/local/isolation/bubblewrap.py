"""Isolation by bubblewrap: new namespaces, and an empty root with only what the plan needs mounted in it."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ...._errors import SetupError
from ...protocol import GUEST_FOLDERS, PACKAGE
from . import system
from .plan import PROXY_PORT, Command, Plan, descriptor_with

_ROOT = Path("/sandbox")
_OURS = "/smolagents-briq"
_ENTRY = f"{_OURS}/_guest/__main__.py"
_READONLY_DEVICES = (sys.executable, "-IS", str(Path(__file__).with_name("readonly_devices.py")))
_COMMON = (
    *("--unshare-user", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--cap-drop", "ALL"),
    *("--new-session", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"),
)
# As process 1 the supervisor cannot be stopped or killed by the code, and its exit ends everything.
_NAMESPACES = (*_COMMON, "--unshare-pid", "--as-pid-1")
_NOT_NAMESPACED = ("/proc/keys", "/proc/timer_list")  # They would list the user's keys and the machine's timers.
_ID_FOR_ROOT = 1000  # Programs such as tar take user 0 to have powers that the code lacks.


class Bubblewrap:
    """Runs the guest under the system's `bwrap`."""

    name = "bubblewrap"
    can_mount = True
    max_processes = 256  # Threads count too.

    def __init__(self) -> None:
        program = shutil.which("bwrap") if sys.platform == "linux" else None
        if program is None:
            raise SetupError(
                "The local sandbox needs bubblewrap, on Linux: `apt install bubblewrap`, or your system's "
                "equivalent."
            )
        self._launcher: tuple[str, ...] = (program,)
        self._user, self._group = os.getuid(), os.getgid()
        if self._user == 0:
            self._launcher = (*_READONLY_DEVICES, "new", program)
            self._user = self._group = _ID_FOR_ROOT
        self._namespaces = _working_options(self._launcher)
        self.filter = _compile_filter()
        self.covered = list(filter(os.path.exists, _NOT_NAMESPACED))

    def command(self, plan: Plan, files: ExitStack) -> Command:
        argv, descriptors = [plan.interpreter.executable, _ENTRY, *plan.arguments], []
        if plan.proxy:
            descriptors.append(plan.proxy.fileno())
            argv[:0] = [argv[0], "-IS", f"{_OURS}/_guest/proxy_port.py", str(descriptors[0]), str(PROXY_PORT)]
        descriptors.append(descriptor_with(self.filter, files))
        options = [*self._namespaces, "--seccomp", str(descriptors[-1])]
        return self._wrap(argv, plan, files, self._launcher, options, descriptors)

    def template_command(self, plan: Plan, files: ExitStack) -> Command:
        """The plan's isolation with none of the user's folders, and without what would stop a fork from moving out.

        That is the system call filter, and a process namespace, whose end would be that of every fork.
        """
        # The certificates are each sandbox's own too. Its variables name them, and it finds no such file.
        variables = self.environment(plan)
        blind = replace(plan, readable=(), writable=(), mounts={}, certificates="", variables=variables)
        argv = [plan.interpreter.executable, _ENTRY, *plan.arguments]
        return self._wrap(argv, blind, files, self._launcher, _COMMON, [], empty_folders=plan.writable)

    def placeholder_command(self, plan: Plan, namespace: int, info: int, files: ExitStack) -> Command:
        """The plan's isolation below a template's user namespace, around `cat`. Its process id goes to `info`."""
        launcher = (*_READONLY_DEVICES, str(namespace), self._launcher[-1])
        options = [*self._namespaces, "--info-fd", str(info)]
        return self._wrap(["/bin/cat"], plan, files, launcher, options, [namespace, info])

    def environment(self, plan: Plan) -> dict[str, str]:
        return plan.environment(_ROOT, [f"{_OURS}/packages"], Path(_OURS)) | {"PWD": str(_ROOT)}

    def _wrap(
        self,
        argv: list[str],
        plan: Plan,
        files: ExitStack,
        launcher: Sequence[str],
        namespaces: Sequence[str],
        descriptors: list[int],
        empty_folders: Sequence[str] = (),
    ) -> Command:
        system.check_access(plan)
        options = [*namespaces, "--uid", str(self._user), "--gid", str(self._group)]
        if not plan.network:
            options.append("--unshare-net")
        options += _mounts(plan)
        for folder in empty_folders:
            options += ["--tmpfs", folder]
        made_up_files = system.made_up_files(plan, _ROOT / "home", "sandbox", self._user, self._group)
        made_up_files |= plan.trust_files(Path(_OURS))
        for path, text in (made_up_files | dict.fromkeys(self.covered, "")).items():
            descriptors.append(descriptor_with(text.encode(), files))
            options += ["--ro-bind-data", str(descriptors[-1]), path]
        for path in ("/proc", "/dev", "/"):
            options += ["--remount-ro", path]
        options += ["--chdir", str(_ROOT)]
        # bubblewrap itself starts with no variables, since one such as LD_PRELOAD would act outside the sandbox.
        for name, value in self.environment(plan).items():
            options += ["--setenv", name, value]
        descriptors.append(descriptor_with(b"".join(os.fsencode(word) + b"\0" for word in options), files))
        return Command([*launcher, "--args", str(descriptors[-1]), "--", *argv], descriptors=descriptors)


def _mounts(plan: Plan) -> Iterator[str]:
    size = (plan.disk_mb or plan.memory_mb) * 2**20
    for folder, limit in ((str(_ROOT), size), ("/tmp", size // 4), ("/dev/shm", size // 4)):
        yield from ("--size", str(limit), "--tmpfs", folder)
    binds = dict.fromkeys(system.readable_paths(plan), "--ro-bind-try") | dict.fromkeys(plan.writable, "--bind")
    for path in sorted(binds):  # A folder comes before what is in it, which it would otherwise cover.
        yield from (binds[path], path, path)
    for path, folder in plan.mounts.items():
        yield from ("--ro-bind", folder, str(_ROOT / path))
    for link, target in _links(plan.interpreter.executable):
        if not any(Path(link).is_relative_to(path) for path in binds):
            yield from ("--symlink", target, link)
    zone = os.path.realpath("/etc/localtime")  # Programs read the zone's name from the link.
    if zone.startswith("/usr/share/"):
        yield from ("--symlink", zone, "/etc/localtime")
    else:
        yield from ("--ro-bind-try", zone, "/etc/localtime")
    for name, path in plan.interpreter.loose_packages.items():
        yield from ("--ro-bind-try", path, f"{_OURS}/packages/{name}")
    for folder in GUEST_FOLDERS:
        yield from ("--ro-bind", str(PACKAGE / folder), f"{_OURS}/{folder}")


def _links(path: str) -> Iterator[tuple[str, str]]:
    """Each step from an executable to the real file, as a link straight to that."""
    real = os.path.realpath(path)
    while path != real:
        yield path, real
        path = os.path.normpath(Path(path).parent / os.readlink(path)) if os.path.islink(path) else real


def _compile_filter() -> bytes:
    from seccompy import UnsupportedError  # It is installed only on Linux.

    from .syscalls import filter_for_namespaces

    try:
        return filter_for_namespaces()
    except UnsupportedError as error:
        raise SetupError(f"The sandbox's system call filter is for x86-64 and arm64 only ({error}).") from None


@functools.cache
def _working_options(launcher: tuple[str, ...]) -> tuple[str, ...]:
    """The options for the namespaces, once an empty sandbox has run with them."""
    program = launcher[-1]
    options: tuple[str, ...] = _NAMESPACES
    if b"--disable-userns" in _run(program, "--help").stdout:
        options += ("--disable-userns",)  # From 0.8. The system call filter refuses them too.
    sized_folder = ("--size", "4096", "--tmpfs", "/dev/shm")
    trial = _run(
        *launcher, "--ro-bind", "/", "/", *sized_folder, *options, "--unshare-net", "--", program, "--version"
    )
    if trial.returncode == 0:
        return options
    stderr = trial.stderr.decode(errors="replace").strip()
    if "--size" in stderr or "setuid" in stderr:
        raise SetupError(
            f"{program} cannot limit the size of a folder ({stderr}). The sandbox needs bubblewrap 0.7 or later, "
            "and not installed setuid."
        )
    raise SetupError(
        f"bubblewrap does not work here ({stderr}). It needs unprivileged user namespaces. On Ubuntu 24.04, give "
        "it an AppArmor profile; in Docker, relax the seccomp and AppArmor profiles (docs/backends.md has both)."
    )


def _run(*argv: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
