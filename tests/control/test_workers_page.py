import re

from control_support import TESTS, finished


def test_the_first_example_prints_what_its_comments_say(python, tmp_path):
    code = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs" / "workers.md").read_text(), re.DOTALL)[0]
    (tmp_path / "first.py").write_text(code)
    expected = "".join(re.findall(r"print\(.*# (.*\n)", code))
    assert finished(python(tmp_path / "first.py")) == (0, expected, "")
