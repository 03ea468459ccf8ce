import re

from tests.cluster.launch import ROOT


def test_the_stitched_prediction_finds_the_stain(start):
    out = start(ROOT / "examples/train_patches.py", 2, arguments=["--steps", 80]).wait(180).ok().out
    assert float(re.search(r"Dice ([\d.]+) on 60 held-out tiles, after 80 steps", out)[1]) > 0.8
