"""Which changes of a program make its function another."""

import functools
import json
import linecache
import runpy

import pytest

from hpcload.store.mapping import identity

PROGRAM = """
import argparse, functools, re
import numpy as np
LIMIT = 5
STOP = {"a", "the"}
TABLE = np.arange(4)
SPACES = re.compile(" +")
settings = {"data": {"length": 128, "rate": 0.1}, "epochs": 4}
args = argparse.Namespace(shift=1, epochs=2)
count = 0
GRAMS = {("a", "b")}
FLOORS = {"length": 1, "fr": 2}

@functools.cache
def helper(x, times=2):
    return [y * times for y in x if y < LIMIT]

class Tokeniser:
    def __init__(self, end):
        self.end = end
        self.unused = "old"
    def __call__(self, x):
        return self.finish(x)
    def finish(self, x):
        return [*x, self.end]
    def other(self):
        return "other"

def make(width):
    tokenise = Tokeniser(end=9)
    first, last = (lambda x: x[:1]), (lambda x: x[-1:])
    def run(rows, *, side, cut=None):
        global count
        count += 1
        rows = [row for row in rows if row not in GRAMS and FLOORS[row]]
        x = tokenise(helper(rows)) + last(rows)
        x = x[: settings["data"]["length"]]
        return x, args.shift, STOP, TABLE, SPACES, width, side, np.sin
    return run

function = functools.partial(make(3), side="left")
"""


@pytest.fixture
def described(tmp_path):
    def described(text):
        path = tmp_path / "program.py"
        path.write_text(text)
        linecache.clearcache()
        function = runpy.run_path(str(path), run_name="__main__")["function"]
        return json.loads(json.dumps(identity.describe(function)))

    return described


def difference(old, new):
    return identity.code_difference(old, new) or identity.value_difference(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LIMIT = 5", "LIMIT = 6"),
        ('"the"', '"an"'),
        ("arange(4)", "arange(1, 5)"),
        ('" +"', '" *"'),
        ("128", "256"),
        ("shift=1", "shift=2"),
        ("times=2", "times=3"),
        ("y < LIMIT", "y <= LIMIT"),
        ("end=9", "end=8"),
        ("[*x, self.end]", "[self.end, *x]"),
        ("x[-1:]", "x[-2:]"),
        ("make(3)", "make(4)"),
        ('"left"', '"right"'),
        ("np.sin", "np.cos"),
        ('("a", "b")', '("a", "c")'),
        ('"fr": 2', '"fr": 3'),
        ('side="left"', 'side="left", cut=512'),
    ],
)
def test_what_the_function_reaches_counts(described, old, new):
    before = described(PROGRAM)
    after = described(PROGRAM.replace(old, new))
    assert difference(before, after)
    assert difference(before, {**after, "python": "another"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import numpy", "\n\n# A comment\nimport numpy"),
        ("        global", '        """A docstring."""\n        global'),
        ("helper(rows))", "helper(\n    rows,  # all\n))"),
        ("def finish(self, x)", "def finish(self, x: list) -> list"),
        ("0.1", "0.2"),
        ("epochs=2", "epochs=3"),
        ('"epochs": 4', '"epochs": 5'),
        ("count = 0", "count = 7"),
        ('"old"', '"new"'),
        ('"other"', '"else"'),
        ("x[:1]", "x[:2]"),
    ],
)
def test_the_rest_does_not(described, old, new):
    assert old in PROGRAM
    before = described(PROGRAM)
    after = described(PROGRAM.replace(old, new))
    assert not difference(before, after)
    other_python = {path: ["other bytecode", syntax] for path, (_, syntax) in after["code"].items()}
    assert not difference(before, {**after, "python": "another", "code": other_python})


def test_code_without_a_file_goes_by_its_bytecode():
    one, same, other = (eval(f"lambda x: x + {k}") for k in (1, 1, 2))
    assert not difference(identity.describe(one), identity.describe(same))
    assert difference(identity.describe(one), identity.describe(other))


def test_a_file_that_was_edited_after_the_start_is_not_believed(tmp_path, described):
    path = tmp_path / "early.py"
    path.write_text("def function(x):\n    return x + 1\n")
    running = runpy.run_path(str(path), run_name="__main__")["function"]
    path.write_text("def function(x):\n    return x + 2\n")
    assert difference(identity.describe(running), described(path.read_text()))


@pytest.mark.parametrize(
    "holding",
    [
        lambda tokenizer: lambda rows: tokenizer.encode_batch(rows),
        lambda tokenizer: functools.partial(map, tokenizer.encode),
    ],
)
def test_a_tokenizer_is_known_by_its_vocabulary_and_settings(holding):
    tokenizers = pytest.importorskip("tokenizers")

    def described(change):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
        change(tokenizer)
        return identity.describe(holding(tokenizer))

    before = described(id)
    assert not difference(before, described(id))
    assert "get_vocab" in difference(before, described(lambda it: it.add_tokens(["<rare>"])))
    assert "truncation" in difference(before, described(lambda it: it.enable_truncation(9000)))
