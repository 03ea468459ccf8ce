"""A folder's files are those that were listed."""

import time

import numpy as np
import pytest

from hpcload import DataError
from tests.store.sources.reading import describe, texts


def test_a_subfolder_that_is_swapped_for_an_older_one(tmp_path):
    for folder, content in ("old", b"old"), ("data/a", b"new"), ("data/b", b"new"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "1.png").write_bytes(content)
    [source] = describe({"image": tmp_path / "data/*/*.png"})[0]["image"].sources
    assert texts(source.take(np.arange(2))) == ["new", "new"]
    time.sleep(0.02)  # a tick of the file system's clock
    (tmp_path / "data/a").rename(tmp_path / "gone")
    (tmp_path / "old").rename(tmp_path / "data/a")
    with pytest.raises(DataError, match="folder that has been replaced"):
        source.take(np.arange(2))
