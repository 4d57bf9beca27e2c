"""Checkpoints of format 1 have no manifest. Their files are known by name, and checked by their own structure."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from realsys.manifest import Manifest, Written, entries

_OURS = re.compile(
    r"trainer/(state\.json|(optimizer|critic|critic_optimizer)\.safetensors)"
    r"|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    r"|(adapter/)?adapter_(config\.json|model\.safetensors)"
    r"|((generation|tokenizer|processor|preprocessor|video_preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|tekken)\.json|merges\.txt|tokenizer\.model"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


def is_ours(name: str) -> bool:
    return bool(_OURS.fullmatch(name))


def untouched(folder: Path, state_name: str) -> Manifest:
    """A manifest of the files that are unchanged. The state was written last, so a newer file has been edited."""
    last = (folder / state_name).stat().st_mtime_ns
    found = {name: (folder / name).lstat() for name in entries(folder) if is_ours(name)}
    return {name: Written(x.st_size, x.st_mtime_ns, None) for name, x in found.items() if x.st_mtime_ns <= last}


def damage(folder: Path, state: dict[str, Any]) -> dict[str, str]:
    """Finds files that are missing, cut short or malformed. Wrong values within a tensor can't be told."""
    names = {name for name in entries(folder) if is_ours(name)} | {"trainer/optimizer.safetensors"}
    index = folder / "model.safetensors.index.json"
    if (state.get("trained_part") or {}).get("lora"):
        within = "adapter/" if (folder / "adapter").is_dir() else ""
        names |= {f"{within}adapter_config.json", f"{within}adapter_model.safetensors"}
    elif not index.exists():
        names |= {"config.json", "model.safetensors"}
    elif not text_fault(index):
        names |= {"config.json", *json.loads(index.read_bytes()).get("weight_map", {}).values()}
    return {name: fault for name in sorted(names) if (fault := _fault(folder / name))}


def text_fault(path: Path) -> str | None:
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            json.loads(text)
    except (OSError, ValueError) as error:
        return f"can't be read ({error})"
    return "is blank" if not text or text.endswith("\0") else None


def _fault(path: Path) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.suffix == ".safetensors":
        try:
            safe_open(path, "numpy")  # checks that the header and the file's length agree
        except (OSError, SafetensorError) as error:
            return f"can't be read ({error})"
    return text_fault(path) if path.suffix in (".json", ".jinja") else None
