"""An agent service: a warm pool, chats that any worker can take, a budget for each tenant, and an audit log.

    pip install fastapi uvicorn
    uvicorn --app-dir docs/examples --factory service:from_environment --workers 2 --timeout-graceful-shutdown 5
    curl localhost:8000/run --json '{"task": "final_answer(6 * 7)"}'

MODEL names a model on Hugging Face, and CHATS the SQLite file. With BRIQ_API_KEY, the sandboxes are briq's.
Without MODEL, a task is taken as the code of its own steps, separated by lines of `---`.
There is no authentication here: put yours in front, and have it set the header X-Tenant.
"""

import gc
import json
import logging
import os
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated

import anyio
from accounts import Accounts, AuditLog, OverBudget
from chats import Chats, Conflict, Database, NoSuchChat
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AfterValidator
from smolagents import ActionStep, AgentError, CodeAgent, FinalAnswerStep, InferenceClientModel, Model

from smolagents_briq import (
    AsyncBriqExecutor,
    BriqBackend,
    ExecutorError,
    ExecutorPool,
    Limits,
    LocalBackend,
    PoolTimeout,
    run_agent,
    stream_agent,
)
from smolagents_briq.testing import ScriptedModel


def check_relative(path):
    if {"", ".."} & set(path.split("/")):
        raise ValueError("The path must lead to a file inside the chat's folder.")
    return path


Task = Annotated[str, Body(embed=True)]
FilePath = Annotated[str, AfterValidator(check_relative)]
STATUS = {
    OverBudget: 429,
    PoolTimeout: 503,
    TimeoutError: 504,
    NoSuchChat: 404,
    FileNotFoundError: 404,
    Conflict: 409,
    ValueError: 400,
    ExecutorError: 502,
    AgentError: 502,
}


class TaskAsCode(Model):
    """Stands in for a model, by reading the latest task as a script."""

    def generate(self, messages, **options):
        texts = [message.content[0]["text"] for message in messages]
        start = max(n for n, text in enumerate(texts) if text.startswith("New task:\n"))
        steps = texts[start].removeprefix("New task:\n").split("\n---\n")
        done = sum(message.role == "assistant" for message in messages[start:])
        if done == len(steps):
            raise RuntimeError("MODEL is not set, so the task must be Python code that calls final_answer(...).")
        return ScriptedModel(*steps[done:]).generate(messages, **options)


class CancelOnDisconnect:
    """Starlette lets a handler run on after its client has gone. This cancels it."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        forward, inbox = anyio.create_memory_object_stream(1)

        async def listen():
            while (message := await receive())["type"] != "http.disconnect":
                await forward.send(message)
            tasks.cancel_scope.cancel()

        with forward, inbox:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listen)
                await self.app(scope, inbox.receive, send)
                tasks.cancel_scope.cancel()


async def until_the_response_is_sent(x_tenant: Annotated[str, Header()] = "anonymous"):
    """Holds a tenant's lease for a handler, which takes it only once the request has been validated."""
    async with AsyncExitStack() as stack:
        yield x_tenant, stack


Held = Annotated[tuple[str, AsyncExitStack], Depends(until_the_response_is_sent)]


def create_app(model, backend, path="chats.db", *, warm=2, limit=5, deadline=120, patience=10, budget=3600):
    """`deadline` is for a request's work, `patience` for a free sandbox, and `budget` for a tenant's CPU in a day.

    All three are in seconds. The database is at `path`, and the audit log beside it.
    """
    database, audit = Database(path), AuditLog(Path(path).with_suffix(".audit.jsonl"))
    chats, accounts = Chats(database), Accounts(database, audit, budget)
    pool = ExecutorPool(
        lambda: AsyncBriqExecutor(backend=backend, recover=True),
        warm=warm,
        limit=limit,
        prepare=announce,
        on_event=audit.on_event,
    )
    prompts = CodeAgent(tools=[], model=model).prompt_templates  # Parsing them is slow, so it is done once.

    @asynccontextmanager
    async def lifespan(app):
        gc.freeze()  # A collection stops every thread, and need not look through the imported modules again.
        async with pool:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(CancelOnDisconnect)
    for kind, status in STATUS.items():

        async def explain(request, error, status=status):
            return JSONResponse({"error": describe(error)}, status)

        app.add_exception_handler(kind, explain)

    async def lease(held, snapshot=None):
        tenant, stack = held
        executor = await stack.enter_async_context(accounts.lease(tenant, pool, patience))
        if snapshot:
            await executor.restore(snapshot)
        return executor

    async def new_agent(executor):
        # Making one compiles its prompt, which would hold up the event loop.
        options = {"model": model, "prompt_templates": prompts, "executor": executor.blocking}
        return await anyio.to_thread.run_sync(lambda: CodeAgent(tools=[], verbosity_level=-1, **options))

    async def save(chat, executor):
        chat.snapshot = (await executor.snapshot()).data
        await chats.save(chat)

    @app.post("/run")
    async def run(task: Task, held: Held):
        agent = await new_agent(await lease(held))
        with anyio.fail_after(deadline):
            return {"answer": str(await run_agent(agent, task))}

    @app.post("/stream")
    async def stream(task: Task, held: Held):
        events = steps_of(await new_agent(await lease(held)), task, anyio.current_time() + deadline)
        return StreamingResponse(events, media_type="text/event-stream")

    @app.get("/stats")
    async def stats():
        return pool.stats()._asdict()

    @app.post("/chats")
    async def open_chat():
        return {"id": await chats.create()}

    @app.post("/chats/{id}/turns")
    async def take_turn(id: str, task: Task, held: Held):
        chat = await chats.load(id)
        executor = await lease(held, chat.snapshot)
        agent = await new_agent(executor)
        agent.memory.steps = chat.steps
        with anyio.fail_after(deadline):
            answer = await run_agent(agent, task, reset=False)
        await save(chat, executor)
        return {"answer": str(answer)}

    @app.put("/chats/{id}/files/{path:path}", status_code=204)
    async def upload(id: str, path: FilePath, request: Request, held: Held):
        chat, data = await chats.load(id), bytearray()
        with anyio.fail_after(deadline):
            async for chunk in request.stream():
                data += chunk
                if len(data) > Limits().transfer_bytes:
                    raise HTTPException(413)
        executor = await lease(held, chat.snapshot)
        await executor.upload(data, path)
        await save(chat, executor)

    @app.get("/chats/{id}/files/{path:path}")
    async def download(id: str, path: FilePath, held: Held):
        executor = await lease(held, (await chats.load(id)).snapshot)
        return Response(await executor.download(path), media_type="application/octet-stream")

    @app.delete("/chats/{id}", status_code=204)
    async def close_chat(id: str):
        await chats.delete(id)

    return app


def from_environment():
    model = InferenceClientModel(os.environ["MODEL"]) if "MODEL" in os.environ else TaskAsCode()
    backend = BriqBackend() if os.environ.get("BRIQ_API_KEY") else LocalBackend(isolation="auto", cpu_seconds=60)
    return create_app(model, backend, os.environ.get("CHATS", "chats.db"))


async def announce(executor):
    """The pool calls this before a sandbox counts as warm. Slow imports and shared data belong here too."""
    place = getattr(executor.sandbox, "isolation", "briq")
    logging.getLogger("uvicorn.error").info("Sandbox %s is ready, under %s.", executor.sandbox.id, place)


async def steps_of(agent, task, deadline):
    try:
        async with stream_agent(agent, task) as events:
            while True:
                # Around the wait alone: a generator must not yield inside a cancel scope.
                with anyio.fail_after(deadline - anyio.current_time()):
                    event = await anext(events, None)
                if event is None:
                    break
                if isinstance(event, ActionStep):
                    error = event.error and str(event.error)
                    yield sse("step", code=event.code_action, observations=event.observations, error=error)
                elif isinstance(event, FinalAnswerStep):
                    yield sse("answer", answer=str(event.output))
    except tuple(STATUS) as error:
        yield sse("error", error=describe(error))


def sse(event, **data):
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"


def describe(error):
    return str(error) or "The request's deadline has passed."
