"""Folders on disk, and archives that describe them."""

import json
import os
import stat
from pathlib import Path


def describe(root):
    """All that is below a folder: a link's target, a file's bytes and whether it runs, or None for a folder."""
    found = {}
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in folders + files):
            mode, name = path.lstat().st_mode, path.relative_to(root).as_posix()
            if stat.S_ISREG(mode):
                found[name] = path.read_bytes(), bool(mode & stat.S_IXUSR)
            else:
                found[name] = None if stat.S_ISDIR(mode) else os.readlink(path)
    return found


def archive(*entries, contents=b"", root=("", "folder", 0, "", None)):
    manifest = json.dumps([root, *entries]).encode()
    return len(manifest).to_bytes(8, "big") + manifest + contents


def file(path, size=0):
    return path, "file", size, "", None


def folder(path):
    return path, "folder", 0, "", None


def link(path, target):
    return path, "link", 0, target, None


def links_stay_inside(root):
    """A link in a loop leads nowhere."""
    links = [Path(root, name) for name, target in describe(root).items() if isinstance(target, str)]
    return all(Path(os.path.realpath(each)).is_relative_to(root) for each in links if not _is_loop(each))


def _is_loop(path):
    try:
        path.stat()
    except OSError as error:
        return "symbolic links" in error.strerror
    return False
