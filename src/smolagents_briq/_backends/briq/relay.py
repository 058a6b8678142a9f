"""Carry one message from briq's `exec` to the supervisor, and its reply back, in base64.

    relay.py send NUMBER PARTS    the message is on stdin, or in that many spool files
    relay.py read NUMBER OFFSET   a further slice of a long reply

It starts for every request, and Python's start and exit are most of an action's cost. So it runs from bytecode,
imports only modules that are written in C, and exits without tidying up. It never starts a supervisor.
"""

import _socket
import binascii
import sys

if sys.platform != "win32":  # the host imports this file too, for its constants
    import posix

SLICE_BYTES = 3_000_000  # 4 MB in base64, under briq's 4 MiB capture
NOT_LISTENING = 3
HUNG_UP = 4


def send(number: int, message: bytes) -> None:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect("supervisor")
    except (FileNotFoundError, ConnectionRefusedError):
        sys.exit(NOT_LISTENING)
    reply = bytearray()
    try:
        connection.sendall(len(message).to_bytes(8, "big"))
        connection.sendall(message)
        while chunk := connection.recv(2**20):
            reply += chunk
    except ConnectionError:
        sys.exit(HUNG_UP)
    if len(reply) != 8 + int.from_bytes(reply[:8], "big"):
        sys.exit(HUNG_UP)
    del reply[:8]
    if len(reply) > SLICE_BYTES:
        with open(f"spool/{number}.reply", "wb") as file:
            file.write(reply)
    _print_slice(len(reply), bytes(reply[:SLICE_BYTES]))


def _read(number: int, offset: int) -> None:
    with open(f"spool/{number}.reply", "rb") as file:
        file.seek(offset)
        _print_slice(posix.fstat(file.fileno()).st_size, file.read(SLICE_BYTES))


def _print_slice(total: int, data: bytes) -> None:
    sys.stdout.buffer.write(b"%d " % total + binascii.b2a_base64(data))


def _collect(number: int, parts: int) -> bytes:
    pieces = [binascii.a2b_base64(sys.stdin.buffer.read())]
    for part in range(parts):
        with open(f"spool/{number}.{part}", "rb") as file:
            pieces.append(file.read())
    for name in posix.listdir("spool"):
        owner = name.partition(".")[0]
        if owner.isdigit() and int(owner) <= number:
            try:  # noqa: SIM105 (importing contextlib would cost every request)
                posix.unlink(f"spool/{name}")
            except FileNotFoundError:
                pass
    return b"".join(pieces)


if __name__ == "__main__":
    posix.chdir(__file__.rpartition("/guest/")[0])  # a socket's path must be short
    number, argument = map(int, sys.argv[2:])
    if sys.argv[1] == "read":
        _read(number, argument)
    else:
        send(number, _collect(number, argument))
    sys.stdout.buffer.flush()
    posix._exit(0)  # noqa: SLF001
