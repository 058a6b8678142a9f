"""Isolation by Landlock and seccomp, which need no privilege, no namespace and no system package.

The host (`isolation`) starts a process that confines the guest, and stays outside it as its parent (`warden`).
Landlock decides which files the guest opens (`rulesets`). A seccomp filter refuses the system calls that reach
other processes in ways that Landlock does not see (`syscalls`). The host compiles both, and the warden applies
them. A few calls are safe or not by what they name, such as `chmod` and `kill`. The filter passes those to the
warden, which answers them (`broker`).

The code can change its memory and its links while the warden looks. So the warden lets a call go ahead only if
that is safe whatever they then hold, and otherwise makes the call itself, on the object that it has checked.
"""
