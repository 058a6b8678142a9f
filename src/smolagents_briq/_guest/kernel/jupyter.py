"""Our Jupyter kernel: ipykernel and IPython, extended by subclass and configuration, and in this file only."""

from __future__ import annotations

import builtins
import io
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from json import dumps, loads  # bound now, since an action may patch `json`
from types import ModuleType
from typing import Any, ClassVar, NoReturn

import IPython.display  # noqa: F401 (our Matplotlib backend looks for it)
import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.parentpoller import ParentPollerUnix
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from jupyter_client.session import Session
from traitlets.config import Config

from ..._wire.messages import JUPYTER_ADDRESS, JUPYTER_MESSAGE_TYPE
from ..processes import describe_exit, open_descriptors

MimeBundle = dict[str, Any]


class Publisher(ZMQDisplayPublisher):  # type: ignore[misc]
    """Gives what `display` shows to a function, since no front end listens on IOPub."""

    on_display: Callable[[MimeBundle], None]

    def publish(self, data: MimeBundle, *args: Any, **kwargs: Any) -> None:
        self.on_display(data)

    def clear_output(self, wait: bool = False) -> None:
        """What has been printed to a pipe cannot be taken back."""


class Shell(ZMQInteractiveShell):  # type: ignore[misc]
    """Provides `display`, `!command` and magics, without the signs by which libraries recognise a notebook."""

    display_pub_class = Publisher

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.config.pop("IPKernelApp", None)  # tqdm looks for this
        del vars(builtins)["__IPYTHON__"]  # pandas looks for this
        for name in ("exit", "quit", "open", "In", "Out", "_", "__", "___", "_ih", "_oh", "__builtin__"):
            self.user_ns.pop(name, None)
        # The default tells its reader to restart the kernel, which a model cannot do.
        pip = f"{shlex.quote(sys.executable)} -m pip"
        self.register_magic_function(lambda line: self.system(f"{pip} {line}"), magic_name="pip")

    def system(self, cmd: str) -> None:
        """Run `!command`. The default gives it a terminal, and does not say when it fails."""
        status = subprocess.call(self.var_expand(cmd, depth=1), shell=True, executable=os.environ.get("SHELL"))
        self.user_ns["_exit_code"] = status
        if status:
            print(f"[The command {describe_exit(status)}.]")

    def init_environment(self) -> None:
        """The default asks child processes for colours."""

    def init_prompts(self) -> None:
        """The default sets `sys.ps1`, which means that a person is typing."""

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        """`%matplotlib inline` leaves our backend in place."""
        return None, "agg"

    def _showtraceback(self, kind: type[BaseException], error: BaseException, lines: list[str]) -> None:
        """Report an error that IPython has caught, as one in a `_repr_png_`."""
        print(f"{kind.__name__}: {error}")


class Kernel(IPythonKernel):  # type: ignore[misc]
    """Takes requests on the shell channel, in the main thread and with no event loop running.

    An action then finds the process as a script would: `asyncio.run` and signals work, and no thread or loop of
    Jupyter's is there for it to disturb.
    """

    shell_class = Shell
    msg_types: ClassVar[list[str]] = [JUPYTER_MESSAGE_TYPE]
    on_request: Callable[[bytes], bytes | None]

    def briq_request(self, shell: zmq.Socket[bytes], identities: list[bytes], message: dict[str, Any]) -> None:
        reply = self.on_request(message.pop("buffers")[0].tobytes())
        if reply is None:  # This is a fork, which has become the kernel long after that request was answered.
            return
        header = {**message["header"], "msg_type": "briq_reply"}
        envelope = {"header": header, "parent_header": message["header"], "metadata": {}, "content": {}}
        self.session.send(shell, envelope, ident=identities, buffers=[reply])

    def listen(self) -> None:
        earlier = open_descriptors()
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.bind(JUPYTER_ADDRESS)
        self._descriptors = open_descriptors() - earlier

    def stop_listening_in_fork(self) -> None:
        """ZeroMQ cannot close a socket without its threads, so its descriptors are closed behind its back."""
        for descriptor in open_descriptors():
            if descriptor in self._descriptors or _is_connection(descriptor):
                os.close(descriptor)

    def start(self) -> NoReturn:
        if sys.platform != "linux":  # where the operating system ends us with the supervisor
            ParentPollerUnix().start()
        while True:
            identities, message = self.session.recv(self._socket, mode=0, content=False)
            self.shell_handlers[message["msg_type"]](self._socket, identities, message)


def _is_connection(descriptor: int) -> bool:
    with suppress(OSError):  # It is no socket.
        connection = socket.socket(fileno=descriptor)
        name = connection.getsockname()
        connection.detach()
        return bool(name == JUPYTER_ADDRESS.removeprefix("ipc://"))
    return False


def create_kernel(main: ModuleType, folder: str) -> Kernel:
    """Make a kernel whose namespace is `main`'s. It has no socket or thread yet, so the process may still fork."""
    config = Config(
        HistoryManager={"enabled": False},
        DisplayFormatter={"active_types": ["text/plain"]},
        Session={"key": b"", "packer": f"{__name__}.pack", "unpacker": f"{__name__}.unpack", "check_pid": False},
    )
    # The shell is a singleton. The kernel would make it itself, but with its files in the user's $HOME.
    shell = Shell.instance(config=config, ipython_dir=folder, user_module=main)
    kernel = Kernel(config=config, session=Session(config=config), user_module=main, user_ns=vars(main))
    shell.kernel = kernel
    return kernel


def send_displays(shell: Shell, on_display: Callable[[MimeBundle], None], images: bool) -> None:
    """Have `display` call the function with an object's text and, if asked, with its picture."""
    shell.display_pub.on_display = on_display
    if images:
        shell.display_formatter.active_types = ["text/plain", "image/png", "image/jpeg"]
        shell.display_formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _draw)


def _draw(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi="figure")
    return picture.getvalue()


def pack(part: object) -> bytes:
    return dumps(part, default=str).encode()


def unpack(data: bytes) -> Any:
    return loads(data)
