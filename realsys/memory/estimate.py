"""The bytes that a workload takes on a device. docs/memory.md compares the estimate with metered peaks."""

import math
from typing import NamedTuple

from realsys.config.plan import TrainerPlan
from realsys.config.training import MOST_NESTED_TRUNKS
from realsys.launch.hardware import Memory
from realsys.memory.workload import Workload

Parts = dict[str, float]

# Reserved on a GPU, beside the estimate, for what torch's tensors don't account for.
_CUDA_CONTEXT = 0.75e9  # for each process: the context, loaded kernels and cuBLAS workspaces
_NCCL_BUFFERS = 0.75e9  # for each process that is one of several ranks
_FRAGMENTATION = 0.02  # of the GPU's memory

_WITH_TORCH, _WITHOUT_TORCH = 4.5e8, 7e7  # host memory that a process takes before it does anything
_CPU_HEADROOM = 0.05
_CPU_ALLOCATOR = 1.5  # times the activations' own size

# Copies of the trainer's and the engine's constants. A test keeps them equal.
LOGIT_CHUNKS_KEPT = 4
PREFILL_TOKENS = 4096  # in one of the engine's steps on a GPU
SCAN_PIECE_TOKENS = 2048
RESERVED_STATES = 2  # for padding and for the probe

_SAMPLER_BYTES = 16  # for each logit of a decode step: four 4-byte temporaries
_SCAN_BYTES = 120  # for each value of a token, in a scan's forward and backward pass without its maker's kernel
_EXTERNAL_OVERHEAD = 2e9  # what vLLM and SGLang take for compilation and graphs, beyond our engine's working memory
ADAPTER_SLOTS = 2  # LoRA adapters on vLLM or SGLang at once: the newest version, and the one before for its requests

_LEAST_STATES = 4
_WORKING = "server's working memory"


class Device(NamedTuple):
    """A GPU or a host, and the processes that compute on it."""

    name: str
    is_gpu: bool
    memory: Memory
    ranks: int = 0
    servers: int = 0  # each rank of a tensor-parallel server counts as one
    colocated_servers: int = 0  # how many of the servers offload weights and cache during a step
    hosts_run: bool = False  # whether all of the run's processes are on this host
    models: tuple[str, ...] = ()  # a named model's name, for each rank of its servers


class PlannedSettings(NamedTuple):
    trainer: TrainerPlan
    longest: int  # tokens of the longest sample that is trained
    cache: int  # tokens in each server's KV cache


class Survey(NamedTuple):
    devices: list[Device]  # those of a worker type are all here, or none of them
    bfloat16: bool  # whether all of the run's devices multiply it natively


class Need(NamedTuple):
    """The peak memory that one device needs."""

    device: Device
    parts: Parts
    reserve: float
    least: float  # with less than this, the run surely fails

    @property
    def estimate(self) -> float:
        return sum(self.parts.values())

    @property
    def spare(self) -> float:
        return self.device.memory.free - self.estimate - self.reserve

    @property
    def impossible(self) -> bool:
        """Whether the run surely fails.

        A host is judged by its total memory, since other programs may free some or swap.
        """
        memory = self.device.memory
        return self.least > (memory.free if self.device.is_gpu else memory.total)


def need(work: Workload, device: Device, settings: PlannedSettings) -> Need:
    state = _times(device.ranks, trainer_state(work, device.is_gpu))
    step = {"activations": device.ranks * activations(work, device.is_gpu, settings)}
    server = server_weights(work) | server_cache(work, settings.cache)
    named, named_weights = _named_parts(work, device), sum(work.named[name].weights for name in device.models)
    if not device.is_gpu:
        server["KV cache"] = min(settings.cache, usable_cache(work, work.needed_context)) * cache_bytes_per_token(work)
        parts = state | step | _times(device.servers, server) | (_host_parts(work, device) if device.hosts_run else {})
        least = sum(state.values()) + (device.servers - device.colocated_servers) * server["server's weights"]
        return Need(device, parts | named, _CPU_HEADROOM * device.memory.free, least + named_weights)
    awake, asleep = server_working(work)
    generating = state | _times(device.servers, server | {_WORKING: awake})
    training = state | step | _times(device.servers - device.colocated_servers, server | {_WORKING: awake})
    training[_WORKING] += device.colocated_servers * asleep
    parts = max(generating, training, key=lambda parts: sum(parts.values())) | named
    in_groups = device.ranks * (work.ranks > 1) + device.servers * (work.server.tensor_parallel > 1)
    in_groups += sum(work.named[name].ranks > 1 for name in device.models)
    least = sum(parts.values()) + _CUDA_CONTEXT * (device.ranks + device.servers + len(device.models) - 1)
    return Need(device, parts, gpu_reserve(device, in_groups), least)


def gpu_reserve(device: Device, in_groups: int) -> float:
    """`in_groups` is how many of the device's processes are one of several ranks."""
    # The process that measured the free memory had a CUDA context of its own.
    contexts = _CUDA_CONTEXT * (device.ranks + device.servers + len(device.models) - 0.5)
    return contexts + _NCCL_BUFFERS * in_groups + _FRAGMENTATION * device.memory.total


def _named_parts(work: Workload, device: Device) -> Parts:
    """Named models never sleep, so they count at every moment of a step."""
    process, needs = 0 if device.is_gpu else _WITH_TORCH, {name: work.named[name] for name in device.models}
    return {
        f"models.{name}": device.models.count(name) * (each.weights + each.working + each.cache + process)
        for name, each in needs.items()
    }


def score_working(work: Workload) -> float:
    """What a batch takes in a model with a score head. An input that is longer than a batch is scored alone."""
    tokens = max(PREFILL_TOKENS, work.shape.context)
    return tokens * work.itemsize * (4 * work.shape.hidden + 3 * work.shape.feed_forward + 3 * work.shape.routed)


def trainer_state(work: Workload, on_gpu: bool) -> Parts:
    """What one rank holds between steps."""
    shape, settings, size, ranks = work.shape, work.trainer, work.itemsize, work.ranks
    networks = 2 if settings.critic else 1
    if settings.lora:
        weights, optimiser = size * shape.parameters / ranks + 4 * work.adapter, 12.0 * work.adapter
    else:
        compute_copy = size if size < 4 and ranks == 1 else 0  # several ranks cast a layer at a time
        trained = shape.parameters - (shape.vision if settings.freeze_vision else 0)
        weights, optimiser = (4 + compute_copy) * shape.parameters / ranks, 12 * trained / ranks
    parts = {"trainer's weights": networks * weights, "gradients and Adam": networks * optimiser}
    if settings.kl_coef and not settings.lora:
        parts["reference model"] = size * shape.parameters / ranks
    if on_gpu and (work.server.takes_device_copies or work.broadcasts):
        parts["published version"] = _version(work) / ranks
    return parts


def activations(work: Workload, on_gpu: bool, settings: PlannedSettings) -> float:
    """What one rank's largest forward and backward pass adds to its state."""
    shape, size = work.shape, work.itemsize
    tokens, scored = _largest_pass(work, settings)
    # Elements per token. A layer saves the inputs and outputs of its two norms, and of attention.
    attention = 4 * shape.hidden + 2 * shape.queries + 2 * shape.kv + shape.norms_save
    if shape.normalizes_heads:
        attention += shape.queries + shape.kv
    fused = shape.has_swiglu and work.fuses_mlp
    # Experts also save a copy of the token for each of them, and what each made of it.
    mlp = (2 if fused else 4) * shape.feed_forward + 2 * shape.routed
    mixers = shape.mixers.layers
    mixer, scan_bytes = _mixer(work, tokens) if mixers else (0, 0)
    attending = shape.layers - mixers or shape.layers  # Falcon-H1's layers have both
    kept = attending * attention + mixers * mixer + shape.layers * mlp
    backward: float = (1 if fused else 2) * shape.feed_forward + 2 * shape.hidden + shape.routed
    backward = max(backward, scan_bytes / (size * max(1, tokens)))
    if shape.latent_queries:  # with so many KV heads, attention's gradients and their float32 sums outweigh the MLP's
        backward = max(backward, 9 * shape.queries)
    if settings.trainer.activation_checkpointing:
        kept, backward = shape.layers * shape.hidden, max(attention, mixer) + mlp + backward
    head = 3 * size * tokens * shape.hidden + _logits(work, on_gpu, scored)
    during, at_the_end = _unsharded(work) if work.ranks > 1 else (0, 0)
    if shape.experts:  # a layer saves its experts' adapters in the compute dtype and in the experts' order
        during += size * work.adapter / (shape.layers if settings.trainer.activation_checkpointing else 1)
    during += _trunks(work, settings)
    if on_gpu:
        return max(size * tokens * kept + max(head, size * tokens * backward) + during, at_the_end)
    # A worker's malloc keeps what is freed, and can't always use it again.
    return _CPU_ALLOCATOR * (size * tokens * (kept + backward) + head) + max(during, at_the_end)


def _trunks(work: Workload, settings: PlannedSettings) -> float:
    """What trunks add to their activations, which count as the pass's: their keys' and values' float32 gradients.

    With checkpointing they also keep the keys and values. Without it, each pass that continues them saves a copy.
    """
    tokens = min(settings.trainer.trunk_tokens, _largest_pass(work, settings)[0]) if work.has_trunks else 0
    copies = 1 if settings.trainer.activation_checkpointing else MOST_NESTED_TRUNKS
    return tokens * work.shape.layers * 2 * work.shape.kv * (4 + copies * work.itemsize)


def _mixer(work: Workload, tokens: int) -> tuple[float, float]:
    """The elements that a recurrent layer saves for each token, and the bytes that torch's scan takes for a piece."""
    shape, mixers = work.shape, work.shape.mixers
    if not mixers.heads:
        return 4 * shape.hidden + 6 * mixers.channels, 0
    saved = 4 * shape.hidden + 3 * mixers.channels + (3 if mixers.delta_rule else 4) * mixers.values
    in_float32 = 13 * mixers.values / work.itemsize  # the gated norm's
    return saved + in_float32, _SCAN_BYTES * mixers.values * min(tokens, SCAN_PIECE_TOKENS)


def _unsharded(work: Workload) -> tuple[float, float]:
    """What FSDP holds in full: during a pass, and at its end, when it reduces the embeddings' and the head's gradients.

    Two layers are gathered at a time. A gradient is made in the compute dtype, and reduced in float32.
    """
    shape, size = work.shape, work.itemsize
    layer, gradient = (shape.parameters - shape.embeddings) / shape.layers, 0 if work.trainer.lora else size + 4
    during = size * (shape.embeddings + 2 * layer) + gradient * max(layer, shape.vocabulary * shape.hidden)
    return during, (size + gradient) * shape.embeddings


def logit_rows(vocabulary: int, itemsize: int, on_gpu: bool) -> int:
    """The trainer's `chunk_rows`, which can't be imported without torch."""
    return max(1, (640 << 20) // (256 * vocabulary * itemsize)) * 256 if on_gpu else max(256, (1 << 24) // vocabulary)


def _largest_pass(work: Workload, settings: PlannedSettings) -> tuple[int, int]:
    """The largest pass's tokens, and how many of them have a loss if all prompts are as long as the longest."""
    budget, longest = settings.trainer.micro_batch_tokens, settings.longest
    if work.open_ended:
        return max(budget, longest), max(budget, longest)
    prompt = min(work.prompt, longest)
    groups = -(-work.trainer.batch_size // work.trainer.minibatches)
    answers = groups * work.group_size * min(work.answer, longest)
    tokens = max(longest, min(budget, groups * prompt + answers))
    return tokens, min(tokens, answers)


def _logits(work: Workload, on_gpu: bool, tokens: int) -> int:
    """Peak bytes of the output head: one chunk's float32 logits and gradient, plus the gradients saved for backward."""
    size, rows = work.itemsize, logit_rows(work.shape.vocabulary, work.itemsize, on_gpu)
    derivative = size if work.shape.caps_logits else 0  # of the soft cap
    if work.trainer.entropy_coef:  # no gradients are saved, and backward needs the probabilities too
        return min(tokens, rows) * (8 + derivative) * work.shape.vocabulary
    starts = range(0, min(tokens, (LOGIT_CHUNKS_KEPT + 1) * rows), rows)
    largest = max((start * size + min(rows, tokens - start) * (4 + size + derivative) for start in starts), default=0)
    return largest * work.shape.vocabulary


def server_weights(work: Workload) -> Parts:
    """The weights' bytes on each of a server's devices.

    vLLM and SGLang update in place, so they need no second copy.
    """
    shape, width = work.shape, work.server.tensor_parallel
    if work.server.backend != "builtin":
        return {"server's weights": work.itemsize * (shape.parameters / width + ADAPTER_SLOTS * work.adapter)}
    # The built-in server divides only the layers' linear weights and experts, and not embeddings.
    share = 1 - (1 - 1 / width) * work.layer_matrices / shape.parameters
    weights = work.itemsize * shape.parameters + 4 * work.adapter
    return {"server's weights": share * weights, "next version": share * _version(work) if work.updates else 0}


def server_working(work: Workload) -> tuple[float, float]:
    """What a server's steps take on a GPU: while it is awake, and while it sleeps.

    CUDA graphs keep a step's temporaries, and a step runs once outside the graphs before it is captured.
    """
    shape, logits = work.shape, work.server.max_running * work.shape.vocabulary
    per_token = (
        4 * shape.hidden
        + 3 * shape.routed
        + max(3 * shape.feed_forward, 2.5 * shape.latent_queries) / work.server.tensor_parallel
    )
    prefill = PREFILL_TOKENS * work.itemsize * per_token
    step = max(_SAMPLER_BYTES * logits, prefill)
    penalty_counts, buffers = 4 * logits, 2 * PREFILL_TOKENS * work.itemsize * shape.hidden
    resident = step + penalty_counts + buffers + (0 if work.server.backend == "builtin" else _EXTERNAL_OVERHEAD)
    # A hybrid's prefill is no graph, so it comes on top of the graphs' memory.
    mixer, scan_bytes = _mixer(work, PREFILL_TOKENS) if shape.mixers.layers else (0, 0)
    return resident + max(step, PREFILL_TOKENS * work.itemsize * mixer / 2 + scan_bytes / 2), resident


def cache_bytes_per_token(work: Workload) -> float:
    """On each of a server's devices."""
    shares = 1 if work.shape.latent_queries else work.server.tensor_parallel  # each rank holds a latent whole
    routing = work.shape.routing_bytes if work.server.backend == "builtin" else 0
    return max(1, work.shape.cached) * work.itemsize / shares + routing


def server_cache(work: Workload, tokens: int) -> Parts:
    parts = {"KV cache": tokens * cache_bytes_per_token(work)}
    if states := recurrent_states(work, tokens):
        each = work.shape.mixers.state_bytes / work.server.tensor_parallel
        parts["recurrent states"] = (states + RESERVED_STATES) * each
    return parts


def recurrent_states(work: Workload, tokens: int) -> int:
    """How many states a hybrid's server holds beside a KV cache of `tokens`.

    A running sequence has one, and so has a group's prompt. A conversation leaves two for its next turn.
    With less cache than the run can use, the states shrink in proportion, though not below the cache's own bytes.
    """
    if not (size := work.shape.mixers.state_bytes):
        return 0
    running = min(work.server.max_running, max(work.sequences, work.eval_sequences if work.eval_answer else 0))
    wanted = running + -(-running // work.group_size) + (2 * running if work.open_ended else 0)
    room = max(wanted * tokens / usable_cache(work, work.context), tokens * cache_bytes_per_token(work) / size)
    return max(_LEAST_STATES, min(wanted, math.ceil(room)))


def usable_cache(work: Workload, longest: int) -> int:
    """Tokens that a server's cache holds if every answer uses its whole budget. A group shares its prompt."""
    slack = 32  # a sequence's last block is partly empty, and it has its own copy of its prompt's last
    prompt = min(work.prompt, longest)
    answer = longest - prompt if work.open_ended else min(work.answer, longest - prompt)
    training = min(work.sequences, work.server.max_running) * (prompt // work.group_size + answer + slack)
    evaluated = longest if work.open_ended else min(longest, prompt + work.eval_answer)
    evaluating = min(work.eval_sequences, work.server.max_running) * (evaluated + slack) if work.eval_answer else 0
    return max(training, evaluating)


def _host_parts(work: Workload, host: Device) -> Parts:
    shape, width = work.shape, work.server.tensor_parallel
    model, builtin = work.itemsize * shape.parameters, work.server.backend == "builtin"
    parts = {"processes": _WITH_TORCH * (work.ranks + work.servers * width) + _WITHOUT_TORCH * work.light_workers}
    if work.broadcasts and not (host.ranks or host.servers):
        return parts
    if host.ranks or host.servers or not work.server.takes_device_copies:
        parts["published versions"] = 2 * _version(work)
    if not builtin or not host.servers:  # a host copy to export, or to offload into
        parts["servers' copies of the model"] = work.servers * model
    return parts


def _version(work: Workload) -> int:
    return 4 * work.adapter if work.trainer.lora else work.itemsize * work.shape.parameters


def _times(count: int, parts: Parts) -> Parts:
    return {name: count * size for name, size in parts.items()}
