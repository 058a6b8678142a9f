"""Real git repositories."""

import os
import subprocess

IDENTITY = ("-c", "user.name=A", "-c", "user.email=a@example.com")


def git(folder, *arguments, **options):
    command = ["git", *IDENTITY, "-c", "protocol.file.allow=always", "-C", folder, *arguments]
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    return os.fsdecode(result.stdout)


def write(folder, files):
    """Bytes or text make a file, and a tuple of one makes a link."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, tuple):
            path.symlink_to(*contents)
        else:
            path.write_bytes(os.fsencode(contents))
    return folder


def repository(folder, files):
    """One whose only commit has these files, ignored or not."""
    git(write(folder, files), "init", "-q", "-b", "main")
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "-qm", "First")
    return folder


def not_ignored(folder, *options):
    listing = git(folder, *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return sorted(listing.split("\0")[:-1])


def shell(executor, command, folder):
    """What a command prints in the sandbox."""
    call = f"subprocess.check_output({command!a}, shell=True, cwd={folder!a}, stderr=subprocess.STDOUT)"
    return os.fsdecode(executor(f"import subprocess; final_answer({call})").output)
