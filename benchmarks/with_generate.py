"""transformers' `generate`. As a program, it answers what `generation.py` asks of a server: MODEL DTYPE --port N."""

import http.server
import json
import sys

import torch
import transformers
from torch import Tensor


def generate(
    model: transformers.PreTrainedModel, prompts: list[list[int]], samples: int, new_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """All samples in one batch: the ids with their prompts padded on the left, their mask, and log-probabilities."""
    width, rows = max(map(len, prompts)), [prompt for prompt in prompts for _ in range(samples)]
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device)
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=new_tokens,
        do_sample=True,
        top_k=0,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    answers = out.sequences[:, width:]
    assert answers.shape == (len(rows), new_tokens)
    steps = zip(out.scores, answers.split(1, 1), strict=True)
    logprobs = torch.cat([scores.log_softmax(-1).gather(1, tokens) for scores, tokens in steps], 1)
    return out.sequences, torch.cat([mask, torch.ones_like(answers)], 1), logprobs


def serve(folder: str, dtype: str, port: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.generation_config = transformers.GenerationConfig()  # without an end token, or ideas of how to sample

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            ids, _, logprobs = generate(model, body["prompt"], body["n"], body["max_tokens"])
            rows = zip(ids[:, -body["max_tokens"] :].tolist(), logprobs.tolist(), strict=True)
            choices = [{"token_ids": tokens, "logprobs": {"token_logprobs": scores}} for tokens, scores in rows]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": choices}).encode())

    http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], int(sys.argv[-1]))
