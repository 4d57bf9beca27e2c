"""The openai package: completions, and a chat whole and streamed."""

import json
import sys
from pathlib import Path

import openai

url, result, *_ = sys.argv[1:]
client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
model, extra = client.models.list().data[0].id, {"return_token_ids": True}
choice = client.completions.create(model=model, prompt=[5, 6], logprobs=0, extra_body=extra).choices[0]
found = [[[5, 6], choice.token_ids, choice.logprobs.token_logprobs]]
options = {"model": model, "messages": [{"role": "user", "content": "ab"}], "max_tokens": 12, "seed": 0}
chat = client.chat.completions.create(**options, logprobs=True, extra_body=extra)
found.append([chat.prompt_token_ids, chat.choices[0].token_ids, [x.logprob for x in chat.choices[0].logprobs.content]])
streamed = "".join(chunk.choices[0].delta.content for chunk in client.chat.completions.create(**options, stream=True))
assert streamed == chat.choices[0].message.content
Path(result).write_text(json.dumps([[*row, [0] * len(row[1])] for row in found]))
