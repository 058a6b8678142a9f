"""`python readonly_devices.py NAMESPACE COMMAND...`: run a command where the devices' own files cannot be changed.

NAMESPACE is the descriptor of a template's user namespace to run it in, or for root, "new".

bubblewrap binds the machine's /dev/null and its kin into the sandbox, and root owns those. It cannot make such a
bind read-only and leave the device usable, but it keeps the bind read-only if its source is so.
"""

import ctypes
import os
import sys

_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom", b"/dev/tty")
_CLONE_NEWNS, _CLONE_NEWUSER = 0x2_0000, 0x1000_0000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 0x1, 0x20, 0x1000


def _check(result: int, step: str) -> None:
    if result == -1:
        sys.exit(f"{step}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    libc, group = ctypes.CDLL(None, use_errno=True), os.getegid()
    namespace, *command = sys.argv[1:]
    if namespace == "new":
        _check(libc.unshare(_CLONE_NEWUSER), "creating namespaces")
        for name, text in (("setgroups", "deny"), ("uid_map", "0 0 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    else:
        _check(libc.setns(int(namespace), _CLONE_NEWUSER), "entering the template's namespace")
        os.close(int(namespace))
    _check(libc.unshare(_CLONE_NEWNS), "creating namespaces")
    for device in _DEVICES:
        locked = os.statvfs(device).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)  # A remount must repeat these.
        for flags in (_MS_BIND, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | locked):
            _check(libc.mount(device, device, None, ctypes.c_ulong(flags), None), f"mounting {device.decode()}")
    os.execve(command[0], command, {})
