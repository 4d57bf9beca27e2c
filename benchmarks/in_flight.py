"""Connections, CPU and memory when all of a batch's requests are made at once.

python benchmarks/in_flight.py

RolloutEngine runs groups of 16 against a mock server, which answers 256 requests at a time, each after 50 ms.
"""

import asyncio
import json
import multiprocessing
import resource
import socket
import time
from concurrent.futures import ProcessPoolExecutor

from aiohttp import web

MAX_RUNNING, GROUP_SIZE = 256, 16
META = {"output_token_logprobs": [[-1.0, 5]] * 8, "completion_tokens": 8, "finish_reason": {"type": "length"}}


def serve(listener):
    running, counts = asyncio.Semaphore(MAX_RUNNING), {"open": 0, "peak": 0}

    async def generate(request):
        counts["open"] += 1
        counts["peak"] = max(counts.values())
        async with running:
            await asyncio.sleep(0.05)
        counts["open"] -= 1
        return web.Response(text=f"data: {json.dumps({'meta_info': META})}\n\n")

    async def describe(request):
        return web.json_response({"data": [{"owned_by": "realsys", "max_running": MAX_RUNNING}], **counts})

    app = web.Application()
    app.add_routes([web.post("/generate", generate), web.get("/{rest:.*}", describe)])
    web.run_app(app, sock=listener, print=None, backlog=4096)


def measure(url, prompts):
    from realsys import Episode, LLMRequest, RolloutEngine, Sample, make_client

    class OneTurn:
        async def arun_episode(self, engine, data):
            reply = await engine.agenerate(LLMRequest(input_ids=[5] * 100, gconfig=engine.gconfig))
            return Episode([Sample.from_response(reply)], 0)

    def peak_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    with make_client("builtin", url) as client, RolloutEngine(client, prompts, group_size=GROUP_SIZE) as engine:
        engine.rollout_batch([{}], OneTurn())
        cpu, memory = time.process_time(), peak_mb()
        assert len(engine.rollout_batch([{}] * prompts, OneTurn())["rewards"]) == prompts * GROUP_SIZE
        cpu, memory = time.process_time() - cpu, peak_mb() - memory
        (server,) = client._known_servers.servers.values()
        peak = client._background.run(server.call("/counts"))["peak"]
    return f"{prompts} prompts: at most {peak} requests in flight, {cpu:.2f} s of CPU, {memory:.0f} MB more memory"


if __name__ == "__main__":
    for prompts in (51, 512):
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener, ProcessPoolExecutor(1) as fresh:
            (server := multiprocessing.Process(target=serve, args=[listener], daemon=True)).start()
            print(fresh.submit(measure, f"http://127.0.0.1:{listener.getsockname()[1]}", prompts).result())
            server.kill()
