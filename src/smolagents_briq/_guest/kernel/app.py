"""An ipykernel that runs each action in the main thread, with no event loop running, as a script would.

The kernel's loop turns only between requests. So `asyncio.run` and signals work in an action unpatched.
"""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from typing import Any

from .. import processes


def main(work: str, calls: str, memory_mb: str) -> None:
    os.setpgid(0, 0)  # signals that the code sends to its group miss the supervisor
    processes.die_with_parent()
    processes.limit(int(memory_mb))
    home = os.getcwd()
    sys.argv = [""]
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    kernel = _start_kernel(home)
    os.chdir(work)
    sys.path.insert(0, work)

    from ..._wire.messages import JUPYTER_MESSAGE_TYPE
    from .requests import Requests

    requests = Requests(kernel.shell, home, socket.socket(fileno=int(calls)))
    inbox: asyncio.Queue[tuple[bytes, asyncio.Future[bytes]]] = asyncio.Queue()

    async def on_request(stream: Any, identities: Any, message: dict[str, Any]) -> None:
        reply = loop.create_future()
        inbox.put_nowait((message["buffers"][0].tobytes(), reply))
        kernel.session.send(stream, "briq_reply", {}, message, identities, buffers=[await reply])

    kernel.shell_handlers[JUPYTER_MESSAGE_TYPE] = on_request
    kernel.start()
    while True:
        request, reply = loop.run_until_complete(inbox.get())
        reply.set_result(requests.handle(request))
        del request, reply
        asyncio.set_event_loop(loop)


def _start_kernel(home: str) -> Any:
    os.environ["IPYTHONDIR"] = f"{home}/ipython"
    hidden = ("debugpy", "jedi")  # a debugger and a completer: much of the start-up time, and of no use
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    from ipykernel import kernelapp
    from traitlets.config import Config

    # Its pipe for forked children listens on a TCP port, and only the stream class uses it.
    iopub_thread = kernelapp.IOPubThread
    kernelapp.IOPubThread = lambda socket, **options: iopub_thread(socket, **{**options, "pipe": False})
    app = kernelapp.IPKernelApp.instance(
        config=Config(HistoryManager={"enabled": False}, Session={"key": b""}),
        transport="ipc",
        ip="kernel",  # relative to the home folder, since a socket's path must be short
        shell_port=1,
        stdin_port=2,
        control_port=3,
        iopub_port=4,
        connection_file=f"{home}/kernel.json",
        outstream_class=None,  # text goes straight to descriptors 1 and 2
    )
    app.init_heartbeat = app.write_connection_file = app.log_connection_info = app.init_pdb = lambda: None
    app.initialize([])
    app.kernel.pre_handler_hook = app.kernel.post_handler_hook = lambda: None  # SIGINT is ours
    if app.poller:
        app.poller.start()
    for name in hidden:
        del sys.modules[name]
    return app.kernel
