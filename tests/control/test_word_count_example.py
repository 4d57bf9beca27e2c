from support.control import TESTS, finished

EXAMPLE = TESTS.parent / "examples" / "word_count.py"


def test_the_example_counts_words(python, tmp_path):
    texts = {"a.txt": "Apple pear apple", "b.txt": "an APPLE, a pear, a quince"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    code, out, errors = finished(python(EXAMPLE, *texts, cwd=tmp_path))
    assert (code, errors) == (0, "")
    *progress, first, second, third = out.splitlines()
    assert sorted(progress) == ["[reader/0] 3 words in a.txt", "[reader/1] 3 words in b.txt"]
    assert [first, second, third] == ["3 apple", "2 pear", "1 quince"]


def test_the_example_names_a_missing_file(python, tmp_path):
    code, _, errors = finished(python(EXAMPLE, "missing.txt", cwd=tmp_path))
    assert code == 1
    assert errors.startswith("error: reader/0 raised FileNotFoundError")
