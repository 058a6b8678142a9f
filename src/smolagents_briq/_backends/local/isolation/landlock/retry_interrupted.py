"""Each Python in the sandbox imports this as it starts, so that a signal does not fail the calls below.

Linux never interrupts them, so Python does not retry them. Here they wait for the warden, and until the warden has
received one, a signal that has a handler fails it with EINTR. Nothing has been done by then.
"""

import errno
import os
import posix

_NAMES = """
    chmod fchmod chown fchown lchown utime truncate link unlink remove kill killpg setsid setpgid setpgrp nice
    setpriority sched_setaffinity sched_setparam sched_setscheduler
"""


class _Retried:
    """Like the built-in function and unlike a `def`, it pickles by name and never becomes a method."""

    def __init__(self, name: str) -> None:
        self.__wrapped__ = getattr(posix, name)
        self.__name__ = self.__qualname__ = name
        self.__module__, self.__doc__ = "posix", self.__wrapped__.__doc__

    def __call__(self, *args: object, **kwargs: object) -> object:
        while True:
            try:
                return self.__wrapped__(*args, **kwargs)
            except BaseException as error:
                # Our frame is left out. Any below it are those of a signal's handler, which has raised this.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                if error.__traceback__ or getattr(error, "errno", None) != errno.EINTR:
                    raise

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def install() -> None:
    for name in _NAMES.split():
        if hasattr(posix, name) and not isinstance(getattr(posix, name), _Retried):  # A venv reads a .pth twice.
            function = vars(os)[name] = vars(posix)[name] = _Retried(name)
            for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if function.__wrapped__ in functions:
                    functions.add(function)
