"""How much memory a run will take, and which settings would make it fit. docs/commands.md has real runs' figures."""

from collections.abc import Iterator
from typing import NamedTuple

from realsys.models.outline import Shape
from realsys.runs.config import RunConfig
from realsys.runs.config_file import load_config
from realsys.runs.devices import SERVER, TRAINER

HOST = "this machine"

_WITH_TORCH, _WITHOUT_TORCH = 3.5e8, 7e7  # what a process takes before it does anything
_CUDA_CONTEXT = 1e9
_LOGITS = 6 * 4 * (1 << 24)  # the chunks that are kept, and two in the making
_HEADROOM = 0.95


class Machine(NamedTuple):
    memory: int
    gpu: int | None = None  # the memory of each
    colocated: bool = False


class Need(NamedTuple):
    parts: dict[str, float]
    room: int

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.total <= _HEADROOM * self.room


def estimate(run: RunConfig, shape: Shape, machine: Machine, prompt: int) -> dict[str, Need]:
    """By place. `prompt` is a usual prompt's length, and every answer is taken to use its whole budget."""
    size = 2 if (shape.dtype if run.dtype == "auto" else run.dtype) == "bfloat16" else 4
    ranks, width = run.workers[TRAINER].count, run.server.tensor_parallel
    servers = 0 if run.server.urls else run.workers[SERVER].count
    version = 4 * shape.adapter if run.trainer.lora else size * shape.parameters
    trainer = _trainer(run, shape, size, prompt)
    weights = (size * shape.parameters + version * (2 if run.trainer.lora else 1)) / width  # one serves, one arrives
    others = sum(each.count for name, each in run.workers.items() if name not in (TRAINER, SERVER))
    host = {"processes": _WITH_TORCH * (ranks + servers * width) + _WITHOUT_TORCH * (others + 3)}
    host["published versions"] = 2 * version
    host["servers' whole copies"] = servers * size * shape.parameters * (width > 1)
    host["gathering"] = 12 * shape.trained * (ranks > 1 and not run.trainer.lora)
    if machine.gpu is None:
        cache = min(_cache(run, shape, size, prompt, _in_flight(run)), machine.memory / 4 / max(1, servers))
        host = {name: ranks * each for name, each in trainer.items()} | host
        host |= {"servers' weights": servers * width * weights, "KV cache": servers * cache}
        return {HOST: Need(host, machine.memory)}
    if ranks > 1:  # before it is sharded
        host["gathering"] = max(host["gathering"], ranks * (size if run.trainer.lora else 4) * shape.parameters)
    # A server's cache takes what is left, unless its size is given. It must hold one group to be of any use.
    cache = _cache(run, shape, size, prompt, run.rollout.group_size, exactly=True) / width
    server = {"weights": weights, "least KV cache": cache, "CUDA": _CUDA_CONTEXT}
    needs = {"each trainer GPU": trainer | {"CUDA": _CUDA_CONTEXT}, "each server GPU": server}
    if machine.colocated:  # the server is asleep during the passes, and the trainer's state stays
        awake = max(trainer.pop("activations"), weights + cache)
        needs = {"each shared GPU": trainer | {"activations or the server": awake, "CUDA": 2 * _CUDA_CONTEXT}}
        host["sleeping servers"] = servers * size * shape.parameters
    elif not servers:
        del needs["each server GPU"]
    return {place: Need(parts, machine.gpu) for place, parts in needs.items()} | {HOST: Need(host, machine.memory)}


def remedies(run: RunConfig, shape: Shape, machine: Machine, prompt: int) -> Iterator[tuple[str, Need]]:
    """Changes that help, the mildest first and each on top of those before, with the place that is then fullest."""

    def overflow(config: RunConfig) -> tuple[float, Need]:
        needs = estimate(config, shape, machine, prompt).values()
        over = sum(max(0, need.total - _HEADROOM * need.room) for need in needs)
        return over, max(needs, key=lambda need: need.total / need.room)

    overrides = ["trainer.activation_checkpointing=true", f"trainer.micro_batch_tokens={_halved(run)}"]
    if run.server.backend == "builtin":
        overrides.append(f"server.kv_cache_tokens={max(128, 4 * (prompt + run.sampling.max_new_tokens))}")
    if machine.gpu is None and not run.server.urls:
        overrides += [f"workers.{SERVER}.count=1", f"workers.{TRAINER}.count=1"]
    over, fullest = overflow(run)
    for override in (*overrides, "dtype=bfloat16", "trainer.lora=true"):
        if override == "trainer.lora=true" and run.trainer.lora:
            continue
        less, then = overflow(changed := load_config(run.plain(), [override]))
        if over - less > 0.02 * fullest.total or (over and not less):
            run, over, fullest = changed, less, then
            yield override, fullest


def _trainer(run: RunConfig, shape: Shape, size: int, prompt: int) -> dict[str, float]:
    """For one rank."""
    settings, ranks = run.trainer, run.workers[TRAINER].count
    networks = 2 if settings.critic else 1
    if settings.lora:
        weights, optimiser = size * shape.parameters / ranks + 4 * shape.adapter, 12.0 * shape.adapter
    else:
        rounded = size if size < 4 and ranks == 1 else 0  # several ranks round a layer at a time
        weights, optimiser = (4 + rounded) * shape.parameters / ranks, 12 * shape.trained / ranks
    reference = size * shape.parameters / ranks * bool(settings.kl_coef and not settings.lora)
    gathered = 2 * size * (shape.vocabulary * shape.hidden + shape.parameters / shape.layers) * (ranks > 1)
    answer = min(run.sampling.max_new_tokens, shape.context)
    batch = settings.batch_size * (prompt + run.rollout.group_size * answer)
    tokens = max(min(settings.micro_batch_tokens, batch), prompt + answer)  # a sample is never split
    layer = 8 * shape.hidden + 2 * shape.kv + 3 * shape.feed_forward
    kept = shape.layers * shape.hidden + 2 * layer if settings.activation_checkpointing else shape.layers * layer
    return {
        "trainer's weights": networks * (weights + gathered) + reference,
        "gradients and Adam": networks * optimiser,
        "activations": tokens * kept * size + min(_LOGITS, 12 * tokens * shape.vocabulary),
    }


def _in_flight(run: RunConfig) -> float:
    """Sequences on each server."""
    groups = min(run.rollout.max_concurrent or 1 << 62, (run.rollout.max_staleness + 1) * run.trainer.batch_size)
    return min(run.server.max_running, groups * run.rollout.group_size / run.workers[SERVER].count)


def _cache(run: RunConfig, shape: Shape, size: int, prompt: int, sequences: float, exactly: bool = False) -> float:
    """On a CPU, pages that are never used take no memory. On a GPU a given size is taken `exactly`."""
    tokens = sequences * (prompt / run.rollout.group_size + min(run.sampling.max_new_tokens, shape.context))
    if given := run.server.kv_cache_tokens:
        tokens = given if exactly else min(given, tokens)
    return tokens * 2 * shape.layers * shape.kv * size


def _halved(run: RunConfig) -> int:
    return max(1, run.trainer.micro_batch_tokens // 2)
