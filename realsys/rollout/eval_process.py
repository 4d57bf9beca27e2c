"""The process in which `realsys eval` runs episodes, so that a tool that crashes it fails only its row.

`python -m realsys.rollout.eval_process FD` reads its settings from socket FD, and replies with a survey of the
sources. It then receives rows as (source, number), and replies with their results. A message with `error` is fatal.
"""

import asyncio
import contextlib
import socket
from typing import Any

from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.named_models import NamedModelClients
from realsys.clients.server import ServerClient
from realsys.clients.slots import requests_in_flight
from realsys.config import RunConfig
from realsys.config.redaction import mask_from_now_on
from realsys.data.serialization import frame, receive
from realsys.errors import ConfigError
from realsys.launch.local import parent_channel
from realsys.rollout.group import problem_of
from realsys.rollout.runner import Runner


async def serve_rows(channel: socket.socket) -> None:
    def fail(error: Exception) -> None:
        writer.write(frame({"error": problem_of(error), "config": isinstance(error, ConfigError)}))

    async def route(prompt: list[int], failed: ServerClient | None) -> ServerClient:
        if failed:
            await server.check()  # raises if the only server is down, since waiting would not help
        return server

    async def find_model(name: str, index: int) -> str:
        return given["named_urls"][name]

    async def answer(source: str, row: int) -> None:
        try:
            writer.write(frame({"source": source, "row": row, "answers": await runner.answers(source, row, route)}))
        except Exception as error:
            fail(error)

    reader, writer = await asyncio.open_connection(sock=channel)
    given: dict[str, Any] = await receive(reader)
    run, connections = RunConfig.model_validate(given["run"]), Connections(given["key"])
    mask_from_now_on(given["run"])
    server = BuiltinServer(given["url"], connections, run.rollout.timeout, given["context"])
    server.slots.resize(requests_in_flight(run.server.max_running))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connections.close)
        try:
            options = {key: given[key] for key in ("scratch", "function_rows")}
            runner = Runner(
                run, given["model_folder"], named=NamedModelClients(run, find_model, given["key"]), **options
            )
            stack.push_async_callback(runner.close)
            await runner.start()
            writer.write(frame({"data": {key: await runner.survey(key, given["context"]) for key in given["survey"]}}))
        except Exception as error:
            fail(error)
        tasks = set()
        while (row := await receive(reader)) is not None:
            tasks.add(task := asyncio.create_task(answer(*row)))
            task.add_done_callback(tasks.discard)
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    asyncio.run(serve_rows(parent_channel()))
