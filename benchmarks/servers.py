"""realsys and its peers as HTTP servers, which are asked alike."""

import ctypes.util
import functools
import json
import os
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from harness import REALSYS, Child
from peer_env import ROOT, vllm_python
from realsys.launch.resources import KEEP_MEMORY

PATIENCE = 1200
SAMPLING = {"temperature": 1.0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}


class Server(Child):
    def __init__(self, name: str, argv: list[Any], env: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self._port = placeholder.getsockname()[1]
        self._launched = time.monotonic()
        super().__init__(name, [*argv, "--port", str(self._port)], env)

    def open(self, route: str, body: dict | None = None) -> Any:
        headers, url = {"Content-Type": "application/json"}, f"http://127.0.0.1:{self._port}{route}"
        request = urllib.request.Request(url, json.dumps(body or {}).encode(), headers)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{self.name} answers {route} with {error.code}: {error.read()[:1000]}") from None

    def post(self, route: str, body: dict | None = None) -> Any:
        with self.open(route, body) as reply:
            return json.load(reply)

    def complete(self, prompts: list[list[int]], samples: int, tokens: int) -> tuple[list, list]:
        """Each answer's ids, and their log-probabilities."""
        reply = self.post("/v1/completions", SAMPLING | {"prompt": prompts, "n": samples, "max_tokens": tokens})
        ids = [choice["token_ids"] for choice in reply["choices"]]
        logprobs = [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]
        assert [*map(len, ids)] == [*map(len, logprobs)]
        return ids, logprobs

    def first_answer(self) -> float:
        """Wait for it. Returns the seconds since the launch."""
        while self.process.poll() is None and time.monotonic() < self._launched + PATIENCE:
            try:
                self.complete([[5, 6, 7]], 1, 2)
                return time.monotonic() - self._launched
            except (urllib.error.URLError, ConnectionError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and "Loading model" not in str(error):  # llama.cpp listens early
                    raise
                time.sleep(0.1)
        raise RuntimeError(f"{self.name} did not come to serve")


def realsys(model: str, dtype: str, context: int, *flags: str) -> Server:
    argv = [*REALSYS, "serve", model, "--dtype", dtype, "--max-context", str(context), *flags]
    return Server("realsys", argv, {})


def generate(model: str, dtype: str) -> Server:
    return Server("generate", [sys.executable, ROOT / "benchmarks/with_generate.py", model, dtype], KEEP_MEMORY)


def vllm(model: str, dtype: str, context: int, *flags: str, cache: Path) -> Server:
    """Whatever it compiles goes to `cache`, so an empty folder makes a cold start."""
    env = vllm_settings() | {"VLLM_CACHE_ROOT": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    argv = [vllm_python(), "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--host", "127.0.0.1"]
    argv += ["--dtype", dtype, "--max-model-len", str(context)]
    argv += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm", *flags]
    return Server("vllm", argv, env)


@functools.cache
def vllm_settings() -> dict[str, str]:
    """Those that vLLM recommends on a CPU. It is installed if need be."""
    if not (tcmalloc := os.environ.get("TCMALLOC") or ctypes.util.find_library("tcmalloc_minimal")):
        sys.exit(
            "vLLM needs tcmalloc to be at its best: `apt install libtcmalloc-minimal4`, or install conda-forge's "
            "gperftools and set TCMALLOC to the path of its libtcmalloc_minimal.so"
        )
    if "TCMALLOC" in os.environ and not os.path.isfile(tcmalloc):  # the loader only warns of a preload that fails
        sys.exit(f"TCMALLOC: there is no file {tcmalloc}")
    return {
        "LD_PRELOAD": f"{tcmalloc}:{Path(vllm_python()).parents[1] / 'lib/libiomp5.so'}",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",
    }
