"""GRPO in a plain PyTorch loop, with realsys for the rollouts alone. First, in another terminal:

OMP_NUM_THREADS=1 realsys serve HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from realsys import Episode, LLMRequest, RolloutEngine, Sample, make_client

GROUP_SIZE, BATCH_SIZE = 8, 4


class Answer:
    """A workflow: one episode for one row."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    async def arun_episode(self, engine, data):
        messages = [{"role": "user", "content": data["prompt"]}]
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        response = await engine.agenerate(LLMRequest(input_ids=ids, gconfig=engine.gconfig))
        text = self.tokenizer.decode(response.output_tokens, skip_special_tokens=True)
        words = re.findall(r"-?\w+(?:[.,]\d+)*", text)
        right, finished = words[-1:] == [str(data["answer"])], response.stop_reason == "stop"
        return Episode([Sample.from_response(response)], reward=1.0 if right and finished else 0.2 * (right + finished))


def grpo_loss(model, batch):
    rewards = batch["rewards"]
    advantages = torch.zeros_like(rewards)
    for group in batch["groups"].unique():  # an episode that failed is left out, so groups may differ in size
        mine = batch["groups"] == group
        advantages[mine] = (rewards[mine] - rewards[mine].mean()) / (rewards[mine].std(correction=0) + 1e-4)
    mask, ids = batch["loss_mask"][:, 1:], batch["input_ids"]
    logits = model(ids, attention_mask=batch["attention_mask"]).logits[:, :-1][mask]
    logprobs = logits.log_softmax(-1).gather(1, ids[:, 1:][mask][:, None])[:, 0]
    weights = (logprobs.detach() - batch["logprobs"][:, 1:][mask]).exp().clamp(max=5)  # older weights sampled these
    return -(weights * advantages[:, None].expand_as(mask)[mask] * logprobs).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", default="127.0.0.1:30000")
    parser.add_argument("--data", type=Path, default=Path(__file__).parent / "sums/train.jsonl")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    workflow = Answer(AutoTokenizer.from_pretrained(args.model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0)

    client = make_client("builtin", args.server)
    client.wait_until_servers_ready(timeout=60)
    with RolloutEngine(client, BATCH_SIZE, 2, group_size=GROUP_SIZE, gconfig={"max_new_tokens": 16}) as engine:
        engine.update_weights(model, version=0).result()  # the server may hold another run's weights
        for step in range(1, args.steps + 1):
            batch = {name: tensor.to(device) for name, tensor in engine.prepare_batch(rows, workflow).items()}
            grpo_loss(model, batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights(model).result()  # generation goes on meanwhile
            print(f"step {step}: reward {batch['rewards'].mean():.2f}", flush=True)


if __name__ == "__main__":
    main()
