"""Images from a class folder and from tar shards: the example, and errors that name a file."""

import re
import tarfile

import numpy as np
import pytest

import hpcload
from tests.cluster.launch import ROOT
from tests.photos import encoded, photos


@pytest.fixture
def files(tmp_path):
    """Windows of two photographs, one five times as common, as a folder and as two shards."""
    rng = np.random.default_rng(0)
    with (
        tarfile.open(tmp_path / "0.tar", "w") as even,
        tarfile.open(tmp_path / "1.tar", "w") as odd,
    ):
        for k in range(120):
            label, (left, top) = int(k % 6 == 0), rng.integers(0, 100, 2)
            window = photos()[label].crop((left, top, left + 500, top + 320)).resize((50, 32))
            path = tmp_path / "folder" / ("temple", "flower")[label] / f"{k}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(window, "JPEG" if k % 50 else "PNG"))
            (tmp_path / "label").write_text(str(label))
            (odd if k % 2 else even).add(path, f"{k}.jpg")
            (odd if k % 2 else even).add(tmp_path / "label", f"{k}.cls")
    return tmp_path


@pytest.mark.parametrize(("path", "ranks"), [("folder", 2), ("*.tar", 1)])
def test_the_example_learns_the_rare_class_too(start, files, path, ranks):
    arguments = [path, "--size", 24, "--batch", 19, "--epochs", 6]
    result = start(ROOT / "examples/train_images.py", ranks, arguments=arguments).wait(180).ok()
    assert float(re.findall(r"on 24 images, ([\d.]+) as the mean", result.out)[-1]) >= 0.9


@pytest.mark.parametrize("placement", ["replicated", "mapped"])
@pytest.mark.parametrize("options", [{}, {"collate": False}, {"processes": 1}], ids=str)
def test_a_truncated_file_is_named(alone, files, options, placement):
    cut = files / "folder/temple/7.JPEG"
    cut.write_bytes(cut.read_bytes()[:-40])
    with tarfile.open(files / "cut.tar", "w") as shard:
        shard.add(files / "folder/temple/5.JPEG", "a/5.jpg")
        shard.add(cut, "a/7.jpg")
    steps = [hpcload.decode_image(), hpcload.center_crop(4)]
    for path, field, name in ("folder", "image", str(cut)), ("cut.tar", "jpg", r"a/7.jpg in .*tar"):
        store = hpcload.Store.open(alone, files / path, placement=placement)
        store = store.subset(slice(None, None, -1))
        loader = hpcload.Loader(alone, store, batch_size=8, transform={field: steps}, **options)
        with loader, pytest.raises(hpcload.DataError, match=f"{name}.*truncated"):
            list(loader)
