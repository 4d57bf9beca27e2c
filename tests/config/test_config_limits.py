"""A config that is too large or too deep is refused at once, in a file, an override or a dict."""

import pytest

from realsys.config.file import load_config
from realsys.errors import ConfigError
from realsys.limits import MAX_NESTING

HEAD = "model: m\ndata: {train: rows.jsonl}\nreward:\n  path: r.py:f\n  args: "


def repeated(first, form):
    levels = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "{" + ", ".join([f"a0: &a0 {first}", *levels]) + "}"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (repeated("[1]", "[{}]"), "aliases repeat"),
        (repeated("{k: 1}", "{{<<: [{}]}}"), "aliases repeat"),
        (f"{{a: &a {'x' * 50_000}, b: [{'*a, ' * 100}]}}", "characters"),
        ("&a {a: *a}", "nested"),
        ("{a: " + "[" * 150 + "]" * 150 + "}", "nested"),
        ("[" * 50_000, "nested"),
    ],
    ids=["aliases", "merges", "text", "cycle", "deep", "deeper"],
)
def test_yaml_whose_aliases_expand_too_far_is_refused(tmp_path, value, reason):
    (path := tmp_path / "run.yaml").write_text(HEAD + value)
    with pytest.raises(ConfigError, match=f"run.yaml .*{reason}"):
        load_config(path)
    path.write_text(HEAD + "{}")
    with pytest.raises(ConfigError, match=f"reward.args .*{reason}"):
        load_config(path, [f"reward.args={value}"])


def test_deep_keys_and_dicts_are_refused_and_ordinary_aliases_work(tmp_path):
    deep = "[" * (MAX_NESTING - 3) + "]" * (MAX_NESTING - 3)
    (path := tmp_path / "run.yaml").write_text(HEAD + f"{{a: &a {{x: 1}}, b: {{<<: *a}}, c: *a, d: {deep}}}")
    args = load_config(path, ["reward.args.c.x=2", "reward.args.d=0"]).reward[0].args
    assert args == {"a": {"x": 1}, "b": {"x": 1}, "c": {"x": 2}, "d": 0}
    with pytest.raises(ConfigError, match="nested"):
        load_config(path, ["reward.args" + ".k" * 5000 + "=1"])
    cycle = {}
    cycle["again"] = cycle
    with pytest.raises(ConfigError, match="nested"):
        load_config({"model": "m", "reward": {"path": "r.py:f", "args": cycle}})
