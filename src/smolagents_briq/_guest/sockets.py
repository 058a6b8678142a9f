"""Messages on a blocking socket inside the sandbox, each after its length."""

from __future__ import annotations

import socket
import struct

from .._wire.messages import Message, pack

_LENGTH = struct.Struct(">Q")


def send(connection: socket.socket, message: Message) -> None:
    data = pack(message)
    connection.sendall(_LENGTH.pack(len(data)))
    connection.sendall(data)


def receive(connection: socket.socket) -> bytearray:
    (size,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return _receive_exactly(connection, size)


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        chunk = connection.recv(min(size - len(data), 2**20))
        if not chunk:
            raise ConnectionResetError("closed in the middle of a message")
        data += chunk
    return data
