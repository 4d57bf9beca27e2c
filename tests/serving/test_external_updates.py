"""How a run updates SGLang and vLLM, for which `realsys serve` stands in. benchmarks/real_vllm.py has the real one."""

import asyncio
import contextlib
import json

import aiohttp
import peft
import pytest
from aiohttp import web

from realsys.config import Job
from realsys.config.file import load_config
from realsys.errors import RealsysError
from realsys.models import host_files
from realsys.protocol import ProbeMismatch
from realsys.serving.api.http import HttpServer, bind
from realsys.serving.backends.adapters import launch_options, why_merged
from support.control import until
from support.external_backend import Driven, switch_point
from support.families import make_family
from support.serving import Served
from support.tiny import make_model, save_model, write_task

PROMPT = list(range(5, 25))
BACKENDS = ["sglang", "vllm"]


class Front(contextlib.ExitStack):
    """Before our server: records requests, and serves each LoRA adapter from a server of its own, as peft merges it.

    It leaves out the adapters on layers whose names end in `skipped`.
    """

    def __init__(self, skipped="nothing"):
        super().__init__()
        self.base, self.adapters, self.bodies, self._skipped = self.enter_context(Served(model())), {}, [], skipped
        self.dead = False
        http = self.enter_context(contextlib.closing(HttpServer(bind("127.0.0.1", 0, None), None)))
        self.url = http.url
        http.start({"GET POST /{path:.*}": self._answer})

    def sent(self, path):
        return [body for asked, body in self.bodies if asked.startswith(path)]

    async def _answer(self, request):
        body = json.loads(await request.read() or "{}")
        self.bodies.append((request.path_qs, dict(body)))
        if self.dead:  # as vLLM is, between the death of its engine and its own exit
            event = 'data: {"error": {"message": "engine dead", "code": 500}}\n\n'
            return web.Response(text=event, status=200 if body else 503)
        if request.path.endswith("/load_lora_adapter"):
            adapted = peft.PeftModel.from_pretrained(model(), body["lora_path"])
            for name, weight in adapted.named_parameters():
                weight.data *= f"{self._skipped}.lora_" not in name
            self.adapters[body["lora_name"]] = self.enter_context(Served(adapted.merge_and_unload()))
            return {}
        if request.path.endswith("/unload_lora_adapter"):
            del self.adapters[body["lora_name"]]
            return {}
        name = body.pop("model", None) or body.pop("lora_path", None)
        if name and name not in self.adapters:
            return web.json_response({"error": {"message": f"{name} does not exist"}}, status=404)
        url = (self.adapters[name] if name else self.base).url + request.path_qs
        async with aiohttp.request(request.method, url, json=body if request.method == "POST" else None) as reply:
            if request.path == "/server_info":
                (info := await reply.json())["vllm_config"]["lora_config"] = {
                    "max_loras": 2,
                    "target_modules": ["k_proj"],
                }
                return info
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response


def model(seed=0):
    return make_model("qwen2", seed)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen2"), "qwen2")


def driving(front, tmp_path, folder, backend, recompute_kv=False, **settings):
    server = {"backend": backend, "urls": [front.url], "recompute_kv": recompute_kv}
    return Driven(tmp_path, folder, server=server, **settings)


def begin(driven, server, tokens=100):
    """The future of a request that `server` has given 20 tokens, and that then waits."""
    server.allow(0)
    asked = driven.ask(tokens, PROMPT)
    server.run_for(20)
    return asked


def generations(front):
    return [body for _, body in front.bodies if body.get("stream")]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_request_is_kept_through_an_update_and_stamped_with_the_older_version(tmp_path, folder, backend, recompute):
    with Front() as front, driving(front, tmp_path, folder, backend, recompute) as driven:
        driven.load(model(), 3).result()
        asked, update = begin(driven, front.base), driven.load(model(1), 4)
        until(lambda: front.base.engine.version != 3 if backend == "sglang" else len(front.sent("/resume")) == 3)
        front.base.allow()
        update.result()
        assert switch_point(reply := asked.result(), model(), model(1), keeps_cache=not recompute) == 20
        assert reply.output_versions == [3] * 100
        later = driven.ask(5, PROMPT).result()
        assert switch_point(later, model(1), model(1), False) == 5 and later.output_versions == [4] * 5
        first, second = generations(front)
        assert recompute or second["cache_salt"] != first.get("cache_salt")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rollback_interrupts_requests_since_their_stamps_would_be_too_new(tmp_path, folder, backend):
    with Front() as front, driving(front, tmp_path, folder, backend) as driven:
        driven.load(model(), 3).result()
        asked, update = begin(driven, front.base), driven.load(model(1), 2)
        until(lambda: all(each.cancelled for each in front.base.engine.running))
        front.base.allow()
        update.result()
        point = switch_point(reply := asked.result(), model(), model(1), keeps_cache=False)
        assert point <= 20 and reply.output_versions == [3] * point + [2] * (100 - point)


def test_what_a_kept_request_samples_from_weights_that_fail_the_probe_is_dropped(tmp_path, folder):
    with Front() as front, driving(front, tmp_path, folder, "vllm") as driven:
        driven.load(model(), 3).result()
        score, server = driven.backend._server.score, driven.backend._server

        async def score_late(ids):  # the kept request ends on the wrong weights meanwhile
            front.base.allow()
            await asyncio.wait(list(server._attempts))
            return await score(ids)

        asked, server.score = begin(driven, front.base), score_late
        with pytest.raises(ProbeMismatch):
            driven.load(model(2), 4, probed=model(1)).result()
        server.score = score
        driven.load(model(1), 5).result()
        point = switch_point(reply := asked.result(), model(), model(1), keeps_cache=False)
        assert point <= 20 and reply.output_versions == [3] * point + [5] * (100 - point)


def test_a_dead_engine_ends_the_worker_and_fails_no_request(tmp_path, folder):
    with Front() as front, driving(front, tmp_path, folder, "vllm") as driven:
        driven.load(model(), 0).result()
        driven.backend._server._identified, front.dead = float("inf"), True
        asked = driven.ask(5, PROMPT)
        with pytest.raises(RealsysError, match="/health answered 503"):
            until(driven.backend.poll)
        assert generations(front) and not asked.done()


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_lora_only_adapters_are_sent_and_requests_finish_on_their_own(tmp_path, folder, backend):
    lora = {"rank": 2, "target_modules": ["k_proj", "down_proj"]}
    with Front() as front, driving(front, tmp_path, folder, backend, trainer={"lora": lora}) as driven:
        models, front.bodies = [driven.adapted(model(), seed) for seed in range(4)], []
        driven.load(models[0], 0).result()
        (oldest,) = front.adapters.values()
        long = begin(driven, oldest)
        driven.load(models[1], 1).result()
        short = begin(driven, previous := [*front.adapters.values()][-1])
        driven.load(models[2], 2).result()
        previous.allow()
        point = switch_point(reply := long.result(), models[0], models[2], keeps_cache=False)
        assert switch_point(short.result(), models[1], models[1], False) == 100
        assert short.result().output_versions == [1] * 100
        assert point <= 20 and reply.output_versions == [0] * point + [2] * (100 - point)

        with pytest.raises(ProbeMismatch):
            driven.load(models[3], 3, probed=models[0]).result()
        assert switch_point(driven.ask(5, PROMPT).result(), models[2], models[2], False) == 5
        assert not front.sent("/pause") and not front.sent("/collective_rpc") and not front.sent("/update_weights")

        front.adapters.clear()  # as after a restart
        driven.ask(5, PROMPT)
        with pytest.raises(RealsysError, match="lost its adapter"):
            until(driven.backend.poll)


def test_a_server_that_skips_part_of_the_adapter_is_sent_merged_weights(tmp_path, folder, capsys):
    lora = {"rank": 2, "target_modules": ["k_proj", "down_proj"]}
    with Front(skipped="k_proj") as front, driving(front, tmp_path, folder, "vllm", trainer={"lora": lora}) as driven:
        assert "ignores an adapter on k_proj" in capsys.readouterr().out
        driven.load(adapted := driven.adapted(model(), 0), 0).result()
        assert switch_point(driven.ask(5, PROMPT).result(), adapted, adapted, False) == 5 and not front.adapters


@pytest.mark.parametrize(
    ("backend", "family", "lora", "reason"),
    [
        ("vllm", "llama", {"rank": 20}, None),
        ("sglang", "qwen3_moe", {"target_modules": ["q_proj"]}, None),
        ("vllm", "qwen3_moe", {}, "experts"),
        ("vllm", "deepseek_v3", {"target_modules": ["kv_b_proj"]}, "deepseek_v3"),
        ("vllm", "llama", {"rank": 600}, "ranks up to 512"),
    ],
)
def test_a_server_is_launched_for_adapters_only_if_it_can_apply_them(tmp_path, backend, family, lora, reason):
    make_family(family).save_pretrained(tmp_path / "model")
    run = load_config(write_task(tmp_path, "model", server={"backend": backend}, trainer={"lora": lora or True}), [])
    job = Job(run=run, model_folder=str(tmp_path / "model"), weights_folder="", digests={})
    if reason:
        assert reason in why_merged(job)
    else:
        options, _ = launch_options(job)
        assert options[options.index("--max-lora-rank") + 1] == {"vllm": "32", "sglang": "16"}[backend]
        assert "q_proj" in options and ("down_proj" in options) == (backend == "vllm") and not why_merged(job)


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([], 16),
        (["launcher=ray"], 8),
        (["launcher=ray", "server.tensor_parallel=4"], 2),
        (["workers.generation_server.external=true"], 8),
    ],
)
def test_room_for_exports_is_asked_only_for_the_servers_that_this_host_can_have(
    tmp_path, monkeypatch, overrides, count
):
    monkeypatch.setattr(host_files, "_host_gpus", lambda: 8)
    settings = {"server": {"backend": "vllm"}, "workers": {"generation_server": {"count": 16}}}
    run = load_config(write_task(tmp_path, "model", **settings), overrides)
    assert host_files.servers_on_this_host(run, on_gpus=True) == count
