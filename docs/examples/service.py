"""An agent service: a warm pool, an answer or a stream of steps, and chats that keep their sandbox.

    pip install fastapi uvicorn
    python docs/examples/service.py [--port 8000] [--model ID]
    curl localhost:8000/run --json '{"task": "final_answer(6 * 7)"}'

Without --model, a task is taken as the code of its own steps, separated by lines of `---`.
There is no authentication here: put yours in front.
"""

import argparse
import json
import os
import secrets
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated

import anyio
import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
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

Task = Annotated[str, Body(embed=True)]
STATUS = {
    PoolTimeout: 503,
    TimeoutError: 504,
    FileNotFoundError: 404,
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


@dataclass
class Chat:
    executor: AsyncBriqExecutor
    agent: CodeAgent
    expiry: anyio.CancelScope  # whose deadline evicts the chat
    turn: anyio.Lock = field(default_factory=anyio.Lock)


def create_app(model, backend, *, warm=2, limit=5, deadline=120, patience=10, idle=300):
    """`deadline` is for a request, `patience` for a free sandbox, and `idle` for a chat; all in seconds."""
    pool = ExecutorPool(lambda: AsyncBriqExecutor(backend=backend, recover=True), warm=warm, limit=limit)
    chats = {}

    @asynccontextmanager
    async def lifespan(app):
        async with pool, anyio.create_task_group() as app.state.chat_holders:
            yield
            app.state.chat_holders.cancel_scope.cancel()

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(CancelOnDisconnect)
    for kind, status in STATUS.items():

        async def explain(request, error, status=status):
            return JSONResponse({"error": describe(error)}, status)

        app.add_exception_handler(kind, explain)

    async def new_agent(executor):
        # Making one parses its prompts, which would hold up the event loop.
        options = {"tools": [], "model": model, "executor": executor.blocking, "verbosity_level": -1}
        return await anyio.to_thread.run_sync(lambda: CodeAgent(**options))

    async def leased_agent():
        async with pool.lease(patience) as executor:
            yield await new_agent(executor)

    @app.post("/run")
    async def run(task: Task, agent: Annotated[CodeAgent, Depends(leased_agent)]):
        with anyio.fail_after(deadline):
            return {"answer": str(await run_agent(agent, task))}

    @app.post("/stream")
    async def stream(task: Task, agent: Annotated[CodeAgent, Depends(leased_agent)]):
        return StreamingResponse(
            steps_of(agent, task, anyio.current_time() + deadline), media_type="text/event-stream"
        )

    @app.get("/stats")
    async def stats():
        return pool.stats()._asdict()

    async def hold_chat(id, *, task_status):
        async with pool.lease(patience) as executor:
            with anyio.move_on_after(idle) as expiry:
                chats[id] = Chat(executor, await new_agent(executor), expiry)
                task_status.started()
                await anyio.sleep_forever()
            chats.pop(id, None)

    @app.post("/chats")
    async def open_chat():
        id = secrets.token_urlsafe()
        await app.state.chat_holders.start(hold_chat, id)
        return {"id": id}

    async def chat_in_use(id: str):
        if id not in chats:
            raise HTTPException(404, "There is no such chat, or it was idle for too long.")
        chat = chats[id]
        async with chat.turn:
            chat.expiry.deadline = anyio.current_time() + deadline + idle
            try:
                yield chat
            finally:
                chat.expiry.deadline = anyio.current_time() + idle

    in_use = Annotated[Chat, Depends(chat_in_use)]

    @app.post("/chats/{id}/turns")
    async def take_turn(task: Task, chat: in_use):
        with anyio.fail_after(deadline):
            return {"answer": str(await run_agent(chat.agent, task, reset=False))}

    @app.put("/chats/{id}/files/{path:path}", status_code=204)
    async def upload(path: str, request: Request, chat: in_use):
        with anyio.fail_after(deadline):
            data = bytearray()
            async for chunk in request.stream():
                data += chunk
                if len(data) > Limits().transfer_bytes:
                    raise HTTPException(413)
            await chat.executor.upload(data, path)

    @app.get("/chats/{id}/files/{path:path}")
    async def download(path: str, chat: in_use):
        with anyio.fail_after(deadline):
            return Response(await chat.executor.download(path), media_type="application/octet-stream")

    @app.delete("/chats/{id}", status_code=204)
    async def close_chat(id: str):
        with suppress(KeyError):
            chats.pop(id).expiry.cancel()

    return app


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", help="a model's id on Hugging Face")
    arguments = parser.parse_args()
    model = InferenceClientModel(arguments.model) if arguments.model else TaskAsCode()
    backend = BriqBackend() if os.environ.get("BRIQ_API_KEY") else LocalBackend(isolation="auto")
    uvicorn.run(create_app(model, backend), port=arguments.port, timeout_graceful_shutdown=5)
