"""Workload G on a model of about 150M random parameters: the built-in engine against transformers' batched `generate`.

Both run in this process, in turn. The prompts are GSM8K's, and the vocabulary is that of --model's tokenizer.
docs/models.md has the method.
"""

import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from generation import NAMES, PROMPTS, SAMPLES
from harness import begin, make_parser, questions, report
from realsys.serving.engine import Engine
from realsys.serving.engine.sequence import Sequence
from with_generate import generate

CONTEXT = 512
_SHARED = {
    "vocab_size": 49152,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
# By `model_type`. Heads and recurrent states have the sizes that released models give them.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "num_hidden_layers": 12,
        "intermediate_size": 2304,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "lfm2": {
        "num_hidden_layers": 12,
        "intermediate_size": 3072,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "conv", "full_attention"] * 4,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 14,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "layer_types": (["mamba"] * 3 + ["attention"] + ["mamba"] * 3) * 2,
    },
    "qwen3_moe": {  # 32 experts, of which a token has 4
        "num_hidden_layers": 8,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
    },
    "deepseek_v3": {  # latent attention, without experts
        "num_hidden_layers": 12,
        "first_k_dense_replace": 12,
        "intermediate_size": 3072,
        "num_key_value_heads": 12,
        "q_lora_rank": 384,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
    },
    "gemma2": {"num_hidden_layers": 12, "intermediate_size": 3072, "head_dim": 64, "query_pre_attn_scalar": 64},
}

System = Callable[[list[list[int]], int], list[float]]  # from prompts and an answer's length to all log-probabilities


def with_realsys(model: Any) -> System:
    engine = Engine(model, max_context=CONTEXT, max_running=PROMPTS * SAMPLES)
    assert engine.batched, "this model takes the plain path"

    def run(prompts: list[list[int]], tokens: int) -> list[float]:
        engine.forget_prompts()
        sequences = [Sequence(prompt, tokens) for prompt in prompts for _ in range(SAMPLES)]
        for sequence in sequences:
            engine.submit(sequence)
        while engine.busy:
            engine.step()
        return [logprob for sequence in sequences for logprob in sequence.logprobs]

    return run


def with_transformers(model: Any) -> System:
    return lambda prompts, tokens: generate(model, prompts, SAMPLES, tokens)[2].flatten().tolist()


def main() -> None:
    systems = {"realsys": with_realsys, "generate": with_transformers}
    parser = make_parser(__doc__, list(systems), rounds=2)
    parser.add_argument("family", choices=list(FAMILIES))
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--tokens", type=int, default=128, help="of each sample")
    parser.add_argument("--cpu-time", action="store_true", help="one thread, timed by its CPU time, for a busy machine")
    args = parser.parse_args()
    begin(args)
    if args.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if args.cpu_time else time.monotonic
    prompts = questions(args.model, args.data, PROMPTS)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(args.family, **_SHARED | FAMILIES[args.family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, args.dtype)).eval()
    print(f"{args.family}: {model.num_parameters() / 1e6:.0f}M parameters")
    running = {name: systems[name](copy.deepcopy(model)) for name in args.systems}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in running}
    for run in running.values():
        run([prompts[0][:8]], 2)  # compiles the kernels
    for number in range(1, 1 + args.rounds):
        for name, run in running.items():
            began = clock()
            logprobs = run(prompts, args.tokens)
            assert len(logprobs) == PROMPTS * SAMPLES * args.tokens
            results[name].append((rate := len(logprobs) / (clock() - began), statistics.fmean(logprobs)))
            print(f"round {number}: {name} {rate:.0f} tokens a second")
    rows = {}
    for name, rounds in results.items():
        rates, means = zip(*rounds, strict=True)
        rows[name] = {"Tokens a second": statistics.median(rates), "Mean log-probability": statistics.fmean(means)}
    speed = {}
    if len(rows) == 2:
        speed[NAMES["generate"]] = rows["realsys"]["Tokens a second"] / rows["generate"]["Tokens a second"]
    report(args, rows, {f"Generation, {args.family}": speed})


if __name__ == "__main__":
    main()
