"""Taking and restoring snapshots. The kernel pickles and unpickles, and the supervisor does the rest."""

from __future__ import annotations

import errno
import io
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._wire import snapshot
from ..._wire.messages import Op, Reply, Request
from ..._wire.parsing import Malformed, dump_json, parse_json
from ..._wire.text import clip, printable
from ..install.installer import InstallFailed
from ..snapshots import files, unpacking
from ..snapshots.folders import WORK
from ..snapshots.moves import Moves
from .folders import Folders
from .jobs import Job
from .keeper import KernelKeeper

_NOTE_CHARS = 2000
_MOUNT = "mount "
_VERSION_1: dict[str, Any] = {"folders": {}, "skipped": {}, "pins": {}, "versions": {}, "has_workdir": False}
_NOT_LOADED = "[The snapshot's variables could not be loaded, so they are gone too.]\n"
_SETTINGS = (
    "[The snapshot keeps the settings of the standard library, NumPy, pandas and Matplotlib. "
    "Other libraries' settings start afresh.]\n"
)
_NO_MEMORY = "there is not enough memory in the sandbox. On the local backend, raise memory_mb"
_NO_DISK = "the sandbox's disk is full. On the local backend, raise disk_mb, which is memory_mb by default"


class Stopped(Exception):
    """The host has stopped the job."""


class Snapshots:
    """Each job has one moment of change. If it fails or is stopped before that, the sandbox is as it was.

    The latest snapshot's variables stay on disk, for a new kernel to start from.
    """

    def __init__(self, keeper: KernelKeeper, folders: Folders) -> None:
        self._keeper = keeper
        self._variables, self._draft = folders.state / "snapshot", folders.state / "snapshot.draft"
        self._standby = keeper.memory.standby
        self._has_kept_variables = False  # whether those on disk are of the snapshot that the standby has
        self._saved = folders.saved
        self._has_workdir = folders.is_users_own
        # Each place that the code's text may point into. The working folder comes first.
        self._places = {
            WORK: str(folders.work.resolve()),
            **{name: str(folder.path) for name, folder in self._saved.items()},
            **{_MOUNT + name: str(path) for name, path in folders.mounts.items()},
        }
        self._addresses = self._places | {"state": str(folders.state)}

    def take(self, job: Job) -> Reply:
        return self._attempt(self._take, job)

    def restore(self, job: Job) -> Reply:
        return self._attempt(self._restore, job)

    def resume(self, job: Job) -> Reply:
        """Give a new kernel the latest snapshot's variables, but for those that have been sent since."""
        reply = self._load(job, keep=job.request.args["reset"])
        if reply.status == "ok":
            self._report_load(parse_json(reply.body), {})
        if reply.status in ("ok", "stopped"):
            return replace(reply, body=b"")
        reply = self._keeper.restart(job)
        self._keeper.tell_model(_NOT_LOADED)
        return reply

    def _attempt(self, perform: Callable[[Job, Callable[[], None]], Reply], job: Job) -> Reply:
        def check_stop() -> None:
            if job.is_stopping:
                raise Stopped

        try:
            return perform(job, check_stop)
        except Stopped:
            return Reply("stopped")
        except OverflowError as error:
            limit = self._keeper.limits["snapshot_bytes"]
            reason = f"{error} takes it over the limit of {limit:,} bytes (snapshot_bytes). Keep less."
        except (Malformed, tarfile.TarError) as error:
            reason = f"it is damaged: {error}"
        except MemoryError:
            if self._standby.give_up() and job.request.op == "snapshot":
                return self._attempt(perform, job)
            reason = _NO_MEMORY
        except OSError as error:
            reason = _NO_DISK if error.errno in (errno.ENOSPC, errno.EDQUOT) else str(error)
        finally:
            self._draft.unlink(missing_ok=True)
        return Reply("error", result=printable(reason))

    def _take(self, job: Job, check_stop: Callable[[], None]) -> Reply:
        args = job.request.args
        options = {name: args[name] for name in ("limit", "secrets", "reset")}
        reply = self._in_kernel(job, "snapshot", path=str(self._draft), **options)
        if reply.name == "OverflowError":
            raise OverflowError(reply.result)
        if reply.status != "ok":
            return _with_limit_named(reply)
        manifest = self._keeper.environment.describe_packages(args["packages"])
        manifest |= {"folders": self._addresses, "has_workdir": self._has_workdir}
        size, packer = self._draft.stat().st_size, files.Packer(self._saved, check_stop)
        with packer.listing(args["limit"] - size):
            manifest["skipped"] = {files.label(self._places, name): why for name, why in packer.skipped.items()}
            skipped = parse_json(reply.body) | manifest["skipped"]
            report, head = dump_json({"missing": skipped, "packages": []}), dump_json(manifest)
            start = report + bytes(snapshot.SIZES.size) + head
            files_at = len(start) + size
            body = io.BytesIO(bytes(files_at))  # The system gives these zeros for nothing.
            body.write(start)
            with self._draft.open("rb") as draft:
                draft.readinto(body.getbuffer()[len(start) :])
            body.seek(files_at)
            packer.write(body)
        if body.tell() - len(report) > args["limit"]:
            raise OverflowError("the working folder" if body.tell() > files_at else "the last variable")
        snapshot.SIZES.pack_into(body.getbuffer(), len(report), len(head), size, body.tell() - files_at)
        self._draft.replace(self._variables)
        self._has_kept_variables = False
        self._tell_missing(skipped, "are still here, but could not be saved, so the snapshot lacks them")
        return Reply("ok", split=len(report), is_committed=True, body=body.getbuffer())

    def _restore(self, job: Job, check_stop: Callable[[], None]) -> Reply:
        keeper, standby, args = self._keeper, self._standby, job.request.args
        body = standby.contents_with(args["digest"]) if "digest" in args else job.request.body
        if body is None:
            return Reply("error", name=snapshot.NOT_KEPT)
        if "digest" not in args:
            standby.keep(body if keeper.memory.can_keep(len(body)) else None)
            self._has_kept_variables = False
        contents = snapshot.split(body)
        manifest = _VERSION_1 | contents.manifest
        members = unpacking.read_members(contents.files, WORK if contents.is_version_1 else "", check_stop)
        moves = Moves.between(manifest["folders"], self._addresses, members)
        unpacker = unpacking.Unpacker(contents.files, members, self._saved, moves)
        last_install = keeper.environment.changed_at()
        packages, missing = self._install(job, manifest)
        # Only a new kernel is sure to have no threads, patches or modules left from before.
        must_restart = keeper.is_used or bool(keeper.death()) or keeper.environment.changed_at() != last_install
        if not (has_variables := self._has_kept_variables and self._variables.exists()):
            with self._draft.open("wb") as draft:
                draft.writelines(moves.in_pickles(contents.variables))
        with unpacker.prepared(check_stop):
            check_stop()
            if must_restart:
                keeper.kill()
            if not has_variables:
                self._draft.replace(self._variables)
            self._has_kept_variables = True
            try:
                unpacker.replace()
            except OSError as error:
                keeper.kill()
                return Reply(
                    "error", result=printable(f"and not all: {error}"), is_committed=True, kernel_lost=True
                )
        reply = self._load_or_wake(job, must_restart)
        if reply.status != "ok":
            keeper.kill()
            return replace(_with_limit_named(reply), is_committed=True, kernel_lost=True)
        missing |= manifest["skipped"] | self._absent_folders(manifest)
        missing |= {files.label(manifest["folders"], name): why for name, why in unpacker.missing.items()}
        report = {"missing": self._report_load(standby.outcome, missing), "packages": packages}
        return Reply("ok", is_committed=True, body=dump_json(report | {"is_kept": standby.contents is not None}))

    def _load_or_wake(self, job: Job, must_restart: bool) -> Reply:
        """Get a kernel with the snapshot's variables, and put what its load found in the standby's `outcome`."""
        keeper, standby, tools = self._keeper, self._standby, job.request.args["tools"]
        conditions = (keeper.environment.changed_at(), tools)
        if standby.pid and standby.conditions == conditions:
            if keeper.wake_standby(job, reset=[], tools=tools):
                return Reply("ok")
            must_restart = True
        standby.dismiss()
        if must_restart and (reply := keeper.restart(job, reset=[], tools=tools)).status != "ok":
            return reply
        if wants_standby := standby.contents is not None and sys.platform == "linux":
            keeper.ask_for_standby()
        reply = self._load(job, keep=[], wants_standby=wants_standby)
        standby.conditions, standby.outcome = conditions, parse_json(reply.body) if reply.status == "ok" else {}
        if not standby.outcome.get("has_standby"):
            standby.dismiss()
        return reply

    def _absent_folders(self, manifest: dict[str, Any]) -> dict[str, str]:
        absent = {
            name.removeprefix(_MOUNT): "it was a mount, and this sandbox has none of that name"
            for name in manifest["folders"]
            if name.startswith(_MOUNT) and name not in self._places
        }
        if manifest["has_workdir"] and not self._has_workdir:
            absent["the workdir"] = "the working folder was a workdir, whose files are not in a snapshot"
        return absent

    def _install(self, job: Job, manifest: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Install with no more reach than the code has. Return the new entries that are there, and what differs."""
        environment, installer = self._keeper.environment, self._keeper.installer(job)
        installed = job.request.args["installed"]
        wanted = {spec: need for spec, need in manifest["packages"].items() if spec not in installed}
        # One that has to be installed anyway comes in the version that was saved.
        exact = [["", manifest["pins"][spec]] for spec in wanted.keys() & manifest["pins"].keys()]
        exact = [need for need in exact if not environment.has_distribution(need[1])]
        needs = {pin: ["", pin] for pin in manifest["additions"]} | wanted
        failed = []
        try:
            installer.ensure([*exact, *needs.values()])
        except InstallFailed:
            for need in exact:
                with suppress(InstallFailed):
                    installer.ensure([need])
            for name, need in needs.items():
                try:
                    installer.ensure([need])
                except InstallFailed:
                    failed.append(name)
        missing = {}
        for name, version in manifest["versions"].items():
            if (present := environment.version_of(name)) != version:
                missing[name] = f"it was version {version} of this package, and here is {present or 'none'}"
        for name in failed:
            missing[name.partition("==")[0]] = f"one of the packages could not be installed: {name}"
        return [spec for spec in wanted if spec not in failed], missing

    def _load(self, job: Job, keep: list[str], wants_standby: bool = False) -> Reply:
        reply = self._in_kernel(job, "restore", path=str(self._variables), keep=keep, wants_standby=wants_standby)
        if reply.status not in ("ok", "stopped"):  # No later kernel is to hang or crash on it too.
            self._variables.unlink(missing_ok=True)
        return reply

    def _report_load(self, outcome: dict[str, Any], others: dict[str, str]) -> dict[str, str]:
        missing: dict[str, str] = outcome["missing"] | others
        self._tell_missing(missing, "did not come back from the snapshot as they were")
        if outcome["has_settings"]:
            self._keeper.tell_model(_SETTINGS)
        return missing

    def _in_kernel(self, job: Job, op: Op, **args: Any) -> Reply:
        args["folders"] = list(self._places.values())
        return self._keeper.run(job, Request(op, args, self._keeper.limits["transfer_timeout"], id=job.request.id))

    def _tell_missing(self, reasons: dict[str, str], what_happened: str) -> None:
        if reasons:
            lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
            if len(lines) > _NOTE_CHARS:  # The names matter most.
                lines = f"\n  {clip(', '.join(reasons), _NOTE_CHARS)}"
            self._keeper.tell_model(printable(f"[These {what_happened}:{lines}]\n"))


def _with_limit_named(reply: Reply) -> Reply:
    if reply.name == "MemoryError":
        return replace(reply, result=_NO_MEMORY)
    return replace(reply, result=_NO_DISK) if f"[Errno {errno.ENOSPC}]" in (reply.result or "") else reply
