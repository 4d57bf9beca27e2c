"""Serve a model over the protocols of SGLang, vLLM, OpenAI, TRL and OpenRLHF."""

import argparse
import contextlib
import gc
import json
import os
import re
import signal
import sys
from collections.abc import Callable

from realsys.errors import ConfigError, printable

EXAMPLE = "realsys serve HuggingFaceTB/SmolLM2-135M-Instruct --port 30000"


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--host", default="127.0.0.1", help="anything but loopback needs a key")
    add("--port", type=_between(0, 65535), default=30000, help="0 takes a free one (default: 30000)")
    add("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    add("--tensor-parallel", type=_between(1, 64), default=1, metavar="N", help="devices that share the model")
    add("--api-key", help="the bearer token that lets other users in; REALSYS_API_KEY keeps it out of `ps`")
    add("--served-model-name", metavar="NAME", help="for OpenAI's routes (default: MODEL)")
    add("--tool-format", type=_name_or_json, metavar="FORMAT", help="as data.tool_format: a name, or JSON")
    add("--max-context", type=_between(32), metavar="TOKENS", help="default: the model's")
    add("--max-running", type=_between(1), default=256, metavar="N", help="sequences decoded at once (default: 256)")
    add("--max-queued", type=_between(1), default=16384, metavar="N", help="more are told to retry (default: 16384)")
    add("--kv-cache-tokens", type=_between(128), metavar="TOKENS", help="default: by the memory plan")
    add("--recompute-kv", action="store_true", help="at new weights, compute the cache of running requests again")
    add("--partial-updates", action="store_true", help="take an update over a process group that lacks some tensors")
    add("--trainer-vllm", type=_release, metavar="VERSION", help="the vLLM with which TRL packs weights, such as 0.35")
    add("--return-sampling-mask", action="store_true", help="give TRL the tokens that top-k and top-p kept")
    add("--name-store", metavar="URL", help="a redis:// or file:// store in which clients find this server")
    add("--name", default="servers", help="under which it stands there (default: servers)")


def run(args: argparse.Namespace) -> int:
    from realsys.addresses import interface_of
    from realsys.launch.resources import keep_memory, raise_descriptor_limit, usable_cores
    from realsys.models.source import find_model
    from realsys.name_resolve import open_store
    from realsys.serving.api.http import HttpServer, bind

    key = args.api_key or os.environ.get("REALSYS_API_KEY")
    raise_descriptor_limit()
    keep_memory()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as stack:
        # Do the quick checks before the slow import of torch.
        listener = bind(args.host, args.port, key)
        http = stack.enter_context(contextlib.closing(HttpServer(listener, key, name=args.host)))
        store = args.name_store and stack.enter_context(contextlib.closing(open_store(args.name_store)))
        if store and http.host in ("0.0.0.0", "::"):
            raise ConfigError(f"others can't connect to {http.host}; with --name-store, give --host one address")
        if http.host not in ("0.0.0.0", "::"):  # NCCL has no authentication, so it listens only where the server does
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_of(http.host))
        local = os.path.exists(args.model) or args.model.startswith(".")
        folder = find_model(os.path.abspath(args.model) if local else args.model)

        import torch

        from realsys.config import ServerConfig
        from realsys.memory.entry_points import engine_options, plan_server
        from realsys.models.tokenizer import load_tokenizer
        from realsys.serving.engine.opening import open_engine
        from realsys.serving.standalone import Standalone

        if "OMP_NUM_THREADS" not in os.environ:  # torch counts the cores without looking at a cgroup's quota
            torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores()) // args.tensor_parallel))
        settings = ("tensor_parallel", "max_running", "max_context", "kv_cache_tokens", "recompute_kv")
        config = ServerConfig(**{name: vars(args)[name] for name in settings})
        decision = plan_server(folder, args.dtype, config, _as_flag)
        print(*decision.lines, sep="\n", file=sys.stderr, flush=True)
        engine, _ = open_engine(folder, decision.plan.dtype, stack, **engine_options(decision.plan, config))
        name, options = args.served_model_name or args.model, {"partial_updates": args.partial_updates}
        options |= {"update_refusal": decision.update_refusal, "tool_format": args.tool_format}
        options |= {"trainer_vllm": args.trainer_vllm, "sampling_masks": args.return_sampling_mask}
        server = Standalone(engine, load_tokenizer(folder), http, name, max_queued=args.max_queued, **options)
        gc.freeze()  # a full collection over torch and transformers would hold a decode step up
        if store:
            store.add_subentry(args.name, http.url, keepalive_ttl=10)
        print(f"serving {printable(name)} at {http.url}", flush=True)
        server.run()
    return 0


def _as_flag(key: str, value: object) -> str:
    flag = "--" + key.removeprefix("server.").replace("_", "-")
    return f"(without {flag})" if value is None else f"{flag} {value}"


def _name_or_json(text: str) -> object:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from None


def _release(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})([.+a-z].*)?", text)):
        raise argparse.ArgumentTypeError("should be a version such as 0.35, as `pip show vllm` gives it")
    return int(found[1]), int(found[2])


def _between(least: int, most: int = 1 << 62) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            bound = f"at least {least}" if int(text) < least else f"at most {most}"
            raise argparse.ArgumentTypeError(f"should be {bound}")
        return int(text)

    return number
