"""TRL's VLLMClient, generating. Its check for an installed vLLM, which it needs only to send weights, is turned off."""

import importlib
import json
import sys
from pathlib import Path

import trl

url, result, *_ = sys.argv[1:]
old = trl.__version__.startswith("0.")
if old:
    importlib.import_module("trl.import_utils")._vllm_available = False
module = importlib.import_module("trl.extras.vllm_client" if old else "trl.generation.vllm_client")
module.is_vllm_available = lambda *args, **options: True
client = module.VLLMClient(base_url=url)

if old:  # it gives ids alone, so they are greedy, to be checked
    completions = client.generate(["ab", "cd"], n=2, temperature=0.0, max_tokens=12)
    found = [[text, ids, None, [0] * len(ids)] for text, ids in zip(["ab", "ab", "cd", "cd"], completions, strict=True)]
    assert len(client.generate(["ab"], guided_decoding_regex="[0-9]{3}")[0]) == 4
else:
    reply = client.generate([[5, 6], [7]], n=2, max_tokens=12)
    rows = zip([[5, 6], [5, 6], [7], [7]], reply["completion_ids"], reply["logprobs"], strict=True)
    found = [[prompt, ids, [each[0] for each in logprobs], [0] * len(ids)] for prompt, ids, logprobs in rows]
    assert len(client.chat([[{"role": "user", "content": "ab"}]], max_tokens=3)["completion_ids"]) == 1
client.reset_prefix_cache()
Path(result).write_text(json.dumps(found))
