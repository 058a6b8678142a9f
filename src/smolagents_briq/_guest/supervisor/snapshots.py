"""Taking and restoring snapshots. The kernel pickles and unpickles, and the supervisor does the rest."""

from __future__ import annotations

import tarfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..._wire.messages import Op, Reply, Request
from ..._wire.parsing import Malformed, dump_json, parse_json
from ..._wire.text import clip, printable
from ..install.installer import InstallFailed
from .folder_archive import Stopped
from .jobs import Job
from .keeper import KernelKeeper
from .snapshot_store import Contents, SnapshotStore

_NOTE_CHARS = 2000
_NOT_LOADED = "[The snapshot's variables could not be loaded, so they are gone too.]\n"


class Snapshots:
    """Each job has one moment of change. If it fails or is stopped before that, the sandbox is as it was."""

    def __init__(self, keeper: KernelKeeper, store: SnapshotStore) -> None:
        self._keeper = keeper
        self._store = store

    def take(self, job: Job) -> Reply:
        try:
            return self._take(job, **job.request.args)
        except OverflowError as error:
            return Reply("error", result=self._too_large(str(error)))
        except Stopped:
            return Reply("stopped")
        finally:
            self._store.discard_draft()

    def restore(self, job: Job) -> Reply:
        try:
            return self._restore(job, Contents.parse(job.request.body))
        except (Malformed, tarfile.TarError) as error:
            return Reply("error", result=printable(f"it is damaged: {error}"))
        except Stopped:
            return Reply("stopped")
        finally:
            self._store.discard_draft()

    def resume(self, job: Job) -> Reply:
        """Give a new kernel the latest snapshot's variables, but for those that have been sent since."""
        reply = self._load(job, keep=job.request.args["reset"])
        if reply.status in ("ok", "stopped"):
            return replace(reply, body=b"")
        reply = self._keeper.restart(job)
        self._keeper.tell_model(_NOT_LOADED)
        return reply

    def _take(self, job: Job, packages: dict[str, list[str]], limit: int, needs: object, **args: Any) -> Reply:
        reply = self._in_kernel(job, "snapshot", path=str(self._store.draft), limit=limit, **args)
        if reply.name == "OverflowError":
            raise OverflowError(reply.result)
        if reply.status != "ok":
            return reply
        skipped = parse_json(reply.body)
        report = dump_json({"missing": skipped, "packages": []})
        manifest = {"packages": packages, "additions": self._keeper.environment.additions()}
        body = self._store.pack(report, manifest, limit, lambda: job.is_stopping)
        self._store.commit()
        self._tell_missing(skipped, "are still here, but could not be saved, so a restart will lose them")
        return Reply("ok", split=len(report), is_committed=True, body=body)

    def _restore(self, job: Job, contents: Contents) -> Reply:
        keeper, args = self._keeper, job.request.args
        wanted = {
            spec: need for spec, need in contents.manifest["packages"].items() if spec not in args["installed"]
        }
        additions = {pin: ["", pin] for pin in contents.manifest["additions"]}
        last_install = keeper.environment.changed_at()
        absent = self._install(job, additions | wanted)
        # Only a new kernel is sure to have no threads, patches or modules left from before.
        must_restart = keeper.is_used or keeper.death() or keeper.environment.changed_at() != last_install

        def before_change() -> None:
            if job.is_stopping:
                raise Stopped
            if must_restart:
                keeper.kill()

        self._store.install(contents, lambda: job.is_stopping, before_change)
        reply = keeper.restart(job, reset=[], tools=args["tools"]) if must_restart else Reply("ok")
        if reply.status == "ok":
            reply = self._load(job, keep=[])
        if reply.status != "ok":
            keeper.kill()
            return replace(reply, is_committed=True, kernel_lost=True)
        if contents.files and not self._store.folder:
            keeper.tell_model("[The snapshot's files were not restored, since the working folder is a workdir.]\n")
        if absent:
            keeper.tell_model(f"[These packages could not be installed: {clip(', '.join(absent), _NOTE_CHARS)}]\n")
        report = {"missing": parse_json(reply.body), "packages": [spec for spec in wanted if spec not in absent]}
        return Reply("ok", is_committed=True, body=dump_json(report))

    def _install(self, job: Job, needs: dict[str, list[str]]) -> list[str]:
        """Install with no more reach than the code has, and return the names of those that fail."""
        installer = self._keeper.installer(job)
        with suppress(InstallFailed):
            installer.ensure(list(needs.values()))
            return []
        if len(needs) == 1:
            return list(needs)
        absent = []
        for name, need in needs.items():
            try:
                installer.ensure([need])
            except InstallFailed:
                absent.append(name)
        return absent

    def _load(self, job: Job, keep: list[str]) -> Reply:
        reply = self._in_kernel(job, "restore", path=str(self._store.variables), keep=keep)
        if reply.status == "ok":
            self._tell_missing(parse_json(reply.body), "did not come back from the snapshot")
        elif reply.status != "stopped":  # no later kernel is to hang or crash on it too
            self._store.variables.unlink(missing_ok=True)
        return reply

    def _in_kernel(self, job: Job, op: Op, **args: Any) -> Reply:
        return self._keeper.run(job, Request(op, args, self._keeper.limits["transfer_timeout"], id=job.request.id))

    def _tell_missing(self, reasons: dict[str, str], what_happened: str) -> None:
        if reasons:
            lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
            self._keeper.tell_model(printable(f"[These variables {what_happened}:{clip(lines, _NOTE_CHARS)}]\n"))

    def _too_large(self, culprit: str) -> str:
        limit = self._keeper.limits["snapshot_bytes"]
        return printable(f"{culprit} takes it over the limit of {limit:,} bytes (snapshot_bytes). Keep less.")
