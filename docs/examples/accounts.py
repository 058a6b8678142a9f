"""What each tenant has spent today, and an audit log of what its sandboxes did, in JSON lines."""

import dataclasses
import json
import time
from contextlib import asynccontextmanager

import anyio

SCHEMA = "CREATE TABLE IF NOT EXISTS spending (tenant TEXT, day TEXT, cpu_seconds REAL, PRIMARY KEY (tenant, day))"
SPENT = "SELECT total(cpu_seconds) FROM spending WHERE tenant = ? AND day = date('now')"
CHARGE = """
    INSERT INTO spending VALUES (?, date('now'), ?)
    ON CONFLICT (tenant, day) DO UPDATE SET cpu_seconds = cpu_seconds + excluded.cpu_seconds
"""


class OverBudget(Exception):
    """The tenant has used up today's CPU time."""


class AuditLog:
    """Workers share the file. Each line is appended by one write, so their lines do not mix."""

    def __init__(self, path):
        self._path = path

    def on_event(self, event):
        self.write(**dataclasses.asdict(event))

    def write(self, **fields):
        with open(self._path, "ab", buffering=0) as file:
            file.write(json.dumps(fields).encode() + b"\n")


class Accounts:
    """Lends a pool's sandboxes to tenants who have not spent `budget` CPU seconds today."""

    def __init__(self, database, audit, budget):
        self._database = database
        self._audit = audit
        self._budget = budget
        database.execute(SCHEMA)

    @asynccontextmanager
    async def lease(self, tenant, pool, timeout):
        ((spent,),) = await self._database.query(SPENT, tenant)
        if spent >= self._budget:
            raise OverBudget(f"Today's budget of {self._budget:g} CPU seconds is spent.")
        sandbox_id = None
        try:
            async with pool.lease(timeout) as executor:
                sandbox_id = executor.sandbox.id
                await self._note("lease", sandbox_id, tenant=tenant)
                yield executor
        finally:
            if sandbox_id:
                with anyio.CancelScope(shield=True):  # A client that hangs up still pays.
                    usage = executor.usage()
                    await self._database.query(CHARGE, tenant, usage.cpu_seconds)
                    await self._note("usage", sandbox_id, tenant=tenant, **dataclasses.asdict(usage))

    async def _note(self, kind, sandbox_id, **details):
        line = {"kind": kind, "time": time.time(), "sandbox_id": sandbox_id, "details": details}
        await anyio.to_thread.run_sync(lambda: self._audit.write(**line))
