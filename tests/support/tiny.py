"""Models and tasks small enough to be made in a test."""

import json
import string

import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<eos>", "<unk>", "user", "assistant", "system", *string.ascii_lowercase, "?"]
EOS = 0
TEMPLATE = (
    "{% for m in messages %}{% if m.role not in ['user', 'assistant', 'system'] %}{{ raise_exception('odd role') }}"
    "{% endif %}{{ m.role }} {{ m.content }} {% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_GROUPED = {**_SIZES, "intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 16}),
    "gpt2": ("gpt2", _SIZES),
    "sliding": ("mistral", {**_GROUPED, "sliding_window": 7}),
    "partly-sliding": ("qwen3", {**_GROUPED, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "capped": ("gemma2", {**_GROUPED, "head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0}),
    "plain": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "max_position_embeddings": 128}),
}


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", chat_template=TEMPLATE)


def make_model(architecture="llama", seed=0, spread=0.2):
    """The usual spread of 0.02 gives nearly uniform logits, which would hide a wrong mask."""
    kind, sizes = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(WORDS), bos_token_id=None, eos_token_id=EOS, initializer_range=spread, **sizes
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, *args, **options):
    make_model(*args, **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def save_score_model(folder, kind="llama", pad_token_id=None):
    settings = {"vocab_size": len(WORDS), "num_labels": 1, "initializer_range": 0.2, "pad_token_id": pad_token_id}
    config = transformers.AutoConfig.for_model(kind, **settings, **_GROUPED)
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, prompt, output, temperature=1.0):
    """The reference: one whole sequence through transformers as it is."""
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(output)), output]


REWARDS = """
def vowels(completions, **columns):
    return [sum(word in "aeiou" for word in text.split()) / 6 for text in completions]
"""


def write_task(folder, model, rows=64, rewards=REWARDS, **settings):
    """A config in which answers are rewarded for their vowels. Sections in `settings` are merged into it."""
    letters = string.ascii_lowercase
    lines = [json.dumps({"prompt": f"{letters[n % 26]} {letters[n // 26 % 26]} ?", "n": n}) + "\n" for n in range(rows)]
    (folder / "train.jsonl").write_text("".join(lines))
    (folder / "test.jsonl").write_text("".join(lines[:20]))
    (folder / "rewards.py").write_text(rewards)
    config = {
        "model": model,
        "run_dir": "run",
        "dtype": "float32",
        "data": {"train": "train.jsonl"},
        "reward": "rewards.py:vowels",
        "sampling": {"max_new_tokens": 6},
        "rollout": {"group_size": 4},
        "trainer": {"steps": 4, "batch_size": 2, "lr": 3e-3},
    }
    for key, value in settings.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "task.yaml").write_text(yaml.safe_dump(config))
    return folder / "task.yaml"
