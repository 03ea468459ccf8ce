"""Files are recognised as their writers leave them."""

import subprocess

import pytest

from tests.store.sources.reading import read, texts


@pytest.mark.parametrize("option", ["--format=v7", "--label=backup"])
def test_tars_that_begin_with_no_magic(tmp_path, option):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    subprocess.run(["tar", "-cf", "x.tar", option, "a.txt", "b.txt"], cwd=tmp_path, check=True)
    assert texts(read(tmp_path / "x.tar")["txt"]) == ["a", "b"]


@pytest.mark.parametrize(("kind", "text"), [("json", '{{"x": {}}}\n'), ("csv", "x\n{}\n")])
def test_sparks_text_parts(tmp_path, kind, text):
    (tmp_path / "_SUCCESS").touch()
    for k, content in enumerate(["", text.format(1), text.format(2)]):
        (tmp_path / f"part-0000{k}-5f3a-c000.{kind}").write_text(content)
    assert read(tmp_path)["x"].tolist() == [1, 2]
