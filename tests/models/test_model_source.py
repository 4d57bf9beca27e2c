"""A model's files from the hub or its cache, and its tokenizer in a process without torch."""

import json
import subprocess
import sys

import huggingface_hub.constants
import pytest
import transformers
from tokenizers import pre_tokenizers

from realsys.errors import ConfigError
from realsys.models.source import find_model
from realsys.models.tokenizer import load_tokenizer
from support.hub import serving
from support.tiny import make_model, make_tokenizer

TEXT = "The  café's 1234 cats,\n\tand e\u0301 <eos> a b"


def test_a_sharded_model_is_found_offline_in_what_transformers_cached(tmp_path, monkeypatch):
    make_model().save_pretrained(repo := tmp_path / "repo", max_shard_size="30KB")
    make_tokenizer().save_pretrained(repo)
    for name in ("results.json", "additional_chat_templates/tools.jinja", "onnx/config.json"):
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text("{}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with serving("me/tiny", repo, "models") as url:
        script = "import sys; from realsys.models.source import find_model; print(find_model('me/tiny'))"
        env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache"), "PYTHONPATH": ":".join(sys.path)}
        subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=200)
    (folder,) = tmp_path.glob("cache/*/snapshots/*")
    assert (folder / "additional_chat_templates/tools.jinja").exists() and not (folder / "onnx").exists()

    (folder / "results.json").unlink()  # transformers never fetches it
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(huggingface_hub.errors.IncompleteSnapshotError):
        huggingface_hub.snapshot_download("me/tiny", allow_patterns="*.json", ignore_patterns="*/*")
    assert find_model("me/tiny") == str(folder)
    (shard := min(folder.glob("model-*.safetensors"))).unlink()
    with pytest.raises(ConfigError, match=f"lacks {shard.name}"):
        find_model("me/tiny")


@pytest.mark.slow
def test_a_worker_gets_the_auto_tokenizers_ids_without_torch_and_can_then_load_a_model(tmp_path, tiny_model):
    vocab = {piece: n for n, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "ca", "ĠĠ"])}
    folders = [tiny_model]
    for kind in ("qwen2", "gpt2", "llama", "phi3"):  # for some, AutoTokenizer overrules the class that was saved
        transformers.GPT2Tokenizer(vocab, [("1", "2"), ("c", "a"), ("Ġ", "Ġ")]).save_pretrained(tmp_path / kind)
        transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
        folders.append(str(tmp_path / kind))
    places = [(folder, str(tmp_path / f"scratch{n}")) for n, folder in enumerate(folders)]
    for n, place in enumerate(places):
        (tmp_path / f"scratch{n}").mkdir()
        load_tokenizer(*place)
    script = f"""
import json, sys
from realsys.models.tokenizer import load_tokenizer
tokenizers = [load_tokenizer(*place) for place in {places!r}]
tokenizers[0].apply_chat_template([{{"role": "user", "content": "a"}}])
print(json.dumps([[each.encode({TEXT!r}) for each in tokenizers], "torch" in sys.modules]))
from transformers import AutoModelForCausalLM
print(type(AutoModelForCausalLM.from_pretrained({tiny_model!r})).__name__)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    expected = [transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT) for folder in folders]
    assert done.stdout.splitlines() == [json.dumps([expected, False]), "LlamaForCausalLM"], done.stderr
    assert expected[1] != expected[2]
