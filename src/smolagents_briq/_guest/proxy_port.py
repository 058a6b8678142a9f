"""`python proxy_port.py DESCRIPTOR PORT COMMAND...`: open the proxy's port inside a closed network, then exec.

Only a process in that network can bind the port. The listening socket goes to the host over the descriptor,
and the host accepts its connections from outside. Nothing of it is left for the code to inherit.
"""

import os
import socket
import sys

if __name__ == "__main__":
    descriptor, port, *command = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as host, socket.create_server(("127.0.0.1", int(port))) as listener:
        socket.send_fds(host, [b"!"], [listener.fileno()])
    os.execv(command[0], command)
