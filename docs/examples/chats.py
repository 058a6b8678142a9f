"""The service's chats, in SQLite: for each, a snapshot of its sandbox and the agent's steps as JSON."""

import json
import secrets
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import anyio
from smolagents import ActionStep, AgentError, AgentLogger, LogLevel, TaskStep, Timing
from smolagents.memory import ToolCall

SCHEMA = "CREATE TABLE IF NOT EXISTS chats (id TEXT PRIMARY KEY, version INTEGER, steps TEXT, snapshot BLOB)"


class NoSuchChat(Exception):
    """The chat was never opened, or has been deleted."""


class Conflict(Exception):
    """Another request changed the chat after this one had read it."""


@dataclass
class Chat:
    """A chat as it was read. `snapshot` is None until its first turn or upload."""

    id: str
    version: int
    steps: list
    snapshot: bytes | None


class Database:
    """A SQLite file that the workers share. Each statement is a transaction of its own."""

    def __init__(self, path):
        self._path = path

    async def query(self, sql, *values):
        return await anyio.to_thread.run_sync(self.execute, sql, *values)

    def execute(self, sql, *values):
        with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
            return connection.execute(sql, values).fetchall()


class Chats:
    """No lock is held during a turn, so a worker that is killed blocks nothing."""

    def __init__(self, database):
        self._database = database
        database.execute(SCHEMA)

    async def create(self):
        id = secrets.token_urlsafe()
        await self._database.query("INSERT INTO chats VALUES (?, 0, '[]', NULL)", id)
        return id

    async def load(self, id):
        rows = await self._database.query("SELECT version, steps, snapshot FROM chats WHERE id = ?", id)
        if not rows:
            raise NoSuchChat("There is no such chat.")
        ((version, steps, snapshot),) = rows
        return Chat(id, version, [step_from_json(step) for step in json.loads(steps)], snapshot)

    async def save(self, chat):
        """Of two requests that read the same version, only the first to get here is saved."""
        steps = json.dumps([step_to_json(step) for step in chat.steps])
        update = """
            UPDATE chats SET version = version + 1, steps = ?, snapshot = ? WHERE id = ? AND version = ?
            RETURNING id
        """
        if not await self._database.query(update, steps, chat.snapshot, chat.id, chat.version):
            raise Conflict("The chat changed during this request, so nothing was saved. Send it again.")

    async def delete(self, id):
        await self._database.query("DELETE FROM chats WHERE id = ?", id)


def step_to_json(step):
    """What the model is shown of a step. An agent that plans, or looks at images, needs more fields."""
    if isinstance(step, TaskStep):
        return {"task": step.task}
    return {
        "step_number": step.step_number,
        "model_output": step.model_output,
        "observations": step.observations,
        "tool_calls": step.tool_calls and [vars(call) for call in step.tool_calls],
        "error": step.error and str(step.error),
    }


def step_from_json(fields):
    if "task" in fields:
        return TaskStep(**fields)
    step = ActionStep(**fields, timing=Timing(start_time=0))
    step.tool_calls = step.tool_calls and [ToolCall(**call) for call in step.tool_calls]
    step.error = step.error and AgentError(step.error, AgentLogger(LogLevel.OFF))
    return step
