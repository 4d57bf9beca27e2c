"""The generated key reference, and the keys that the other pages name."""

import re
import runpy
from typing import Literal

import pytest
from pages import BASE, ROOT, SNIPPETS
from pydantic import Field

from realsys.config import RunConfig
from realsys.config.base import NonNegative, Positive, Section
from realsys.config.data import RowsConfig, SourceConfig
from realsys.config.file import load_config

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate.py"))
PAGE = GENERATOR["PAGE"].read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| `([\w.<>]+)` \| ([^|]*) \|", PAGE, re.MULTILINE))  # each key's default


class Described(Section):
    size: Positive | None = None
    """One line,
    and another. Default: by the weather"""
    kind: Literal["a", "b"] = Field("a", alias="class")
    """Either a|b."""
    mode: Literal["on", "off"] = "on"
    """Or `off`."""
    rates: list[NonNegative] = [1e-6, 0.5]
    """Several."""


class Undescribed(Section):
    first: int = 0
    second: int = 0
    """This is not about the first."""


def leaves(settings, prefix=""):
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def test_the_reference_is_up_to_date():
    assert GENERATOR["updated"](PAGE, GENERATOR["reference"]()) == PAGE, "run `python docs/generate.py`"


def test_the_list_of_models_has_the_families_that_are_tested():
    page = GENERATOR["MODELS_PAGE"].read_text(encoding="utf-8")
    assert GENERATOR["updated"](page, GENERATOR["model_list"]()) == page, "run `python docs/generate.py`"


def test_it_has_just_the_keys_of_a_resolved_config():
    reward = {"path": "math", "name": "n", "args": {}, "form": "trl"}
    trainer = {"algorithm": "ppo", "lora": True, "distill": {}}
    given = {"reward": reward, "workflow": "agent", "trainer": trainer, "models": {"teacher": "a/b"}}
    plain = load_config(BASE | given, ["data.sampler=mine:Sampler"]).plain()
    plain |= {"reward": plain["reward"][0], "workers": {"<name>": plain["workers"]["model_worker"]}}
    plain |= {"models": {"<name>": plain["models"]["teacher"]}}
    of_a_source = {f"data.train.<name>.{key}" for key in SourceConfig.model_fields.keys() - RowsConfig.model_fields}
    assert set(ROWS) == set(leaves(plain)) - {"workflows"} | of_a_source


def test_each_default_can_be_typed_as_it_is_shown():
    base = BASE | {"trainer": {"algorithm": "grpo", "lora": {}}}
    shown = {key: default.strip("`") for key, default in ROWS.items() if re.fullmatch("`[^`]+`", default)}
    only_if_given = ("reward.", "models.", "profile.", "trainer.critic.", "trainer.distill.")
    typed = [
        f"{key.replace('<name>', 'model_worker')}={default}"
        for key, default in shown.items()
        if not key.startswith(only_if_given) and default not in ROWS and default != "clip"
    ]
    assert len(typed) > 60
    assert load_config(base, typed) == load_config(base)


def test_a_row_has_the_default_the_docstring_and_the_choices():
    assert GENERATOR["_table"](Described, "x.").splitlines()[2:] == [
        "| `x.size` | by the weather | One line, and another. |",
        "| `x.class` | `a` | Either a\\|b. Values: `a`, `b`. |",
        "| `x.mode` | `on` | Or `off`. |",
        "| `x.rates` | `[1e-6, 0.5]` | Several. |",
    ]


def test_a_field_without_a_description_is_refused():
    with pytest.raises(ValueError, match=r"x\.first has no description"):
        list(GENERATOR["keys"](Undescribed, "x."))


def test_every_key_that_a_page_names_exists():
    def is_ours(snippet):  # only the first column of that page's tables
        line = snippet.page.read_text(encoding="utf-8").splitlines()[snippet.line - 1]
        return snippet.page.name != "coming-from.md" or f"`{snippet.text}`" in [*line.split("|"), line][1]

    sections = "|".join(key.path for key in GENERATOR["sections"](RunConfig) if "." not in key.path)
    named = {
        re.sub(r"^workers\.[^.]+", "workers.<name>", match[1]): snippet
        for snippet in SNIPPETS
        if snippet.language == "inline"
        and (match := re.match(rf"((?:{sections})(?:\.[\w<>]+)+)($|=|: )", snippet.text))
        and not match[1].endswith((".py", ".yaml", ".json", ".jsonl"))
        and is_ours(snippet)
    }
    assert len(named) > 100
    unknown = {
        key: str(snippet)
        for key, snippet in named.items()
        if not any(f"{known}.".startswith(f"{key}.") or key.startswith("workflow.args.") for known in ROWS)
    }
    assert unknown == {}
