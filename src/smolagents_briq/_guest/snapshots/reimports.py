"""Keeping the project's modules from changing files, when a version 1 snapshot imports them again.

Such a snapshot has only their names. Their top level has written its files once already, and the code has added to
them since.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from .inspection import attributes_of
from .modules import is_project_folder

_HARMFUL = {
    *("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.utime", "shutil.rmtree"),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "subprocess.Popen", "sqlite3.connect", "open"),
}
_REHEARSAL_SECONDS = 30  # A fork lacks the threads that a library may wait for. One that hangs counts as harmful.
# From linux/landlock.h, and the numbers of its system calls.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_CHANGES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # writing a file, removing a folder, removing a file and making one


@contextmanager
def guarded(folders: list[str]) -> Iterator[None]:
    """What a project's module writes with `open` goes nowhere. Any other change fails, and the module is named."""
    plain_open, watched, kernel = builtins.open, list(folders), os.getpid()
    diverted: list[tuple[Any, Any]] = []

    def is_importing() -> bool:
        frame: FrameType | None = sys._getframe() if watched else None
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is not None and is_project_folder(os.path.dirname(frame.f_code.co_filename), watched)

    def diverting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode or isinstance(file, int) or not is_importing():
            return plain_open(file, mode, *args, **kwargs)
        diverted.append((os.path.abspath(file), plain_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)))
        return diverted[-1][1]

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if not watched:
            return
        if event == "exec" and os.getpid() == kernel:
            is_harmful, how = _writes_in_rehearsal(arguments[0], watched), "from compiled code"
        else:
            is_harmful, how = _is_harmful(event, arguments) and is_importing(), event
        if is_harmful:
            raise PermissionError(f"importing its module again would change files ({how}). Import it yourself")

    sys.addaudithook(audit)  # It cannot be removed, and does nothing once `watched` is empty.
    builtins.open = io.open = diverting_open
    try:
        yield
    finally:
        builtins.open = io.open = plain_open
        watched.clear()
        for path, file in diverted:
            _reconnect(path, file)


def _is_harmful(event: str, arguments: tuple[Any, ...]) -> bool:
    if event not in _HARMFUL or arguments[:1] in ((os.devnull,), (":memory:",)):
        return False
    return event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int))


def _writes_in_rehearsal(code: CodeType, folders: list[str]) -> bool:
    """Compiled code, such as Arrow's, writes unseen by Python. So a module runs first in a read-only fork."""
    path = code.co_filename
    if not (os.path.isabs(path) and is_project_folder(os.path.dirname(path), folders)):
        return False
    modules = [each for each in list(sys.modules.values()) if attributes_of(each).get("__file__") == path]
    if not modules or sys.platform != "linux":
        return False
    if (pid := os.fork()) == 0:
        was_refused = False
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_REHEARSAL_SECONDS)
            sys.stdout = sys.stderr = io.StringIO()
            if _forbid_writes(folders[0], ["/dev", *folders[1:]]):
                exec(code, vars(modules[0]))
        except Exception as error:  # Any other failure will show in the import itself.
            was_refused = os.strerror(errno.EACCES) in str(error)
        finally:
            os._exit(was_refused)
    return os.waitpid(pid, 0)[1] != 0


def _forbid_writes(work: str, writable: list[str]) -> bool:
    """Hold this process to a Landlock ruleset. Return False if this Linux has no Landlock."""
    from .. import libc

    try:
        ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGES), 8, 0)
    except OSError:
        return False
    for folder in writable:
        if os.path.isdir(folder) and not Path(work).is_relative_to(folder):
            rule = struct.pack("=Qi", _CHANGES, os.open(folder, os.O_PATH))
            libc.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    libc.forbid_new_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    return True


def _reconnect(path: str, file: Any) -> None:
    """If the module has kept the file open, what it writes from now on is added to the real one."""
    if not file.closed and os.path.isdir(os.path.dirname(path)):
        file.flush()
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        os.dup2(descriptor, file.fileno(), inheritable=False)
        os.close(descriptor)
