"""The examples for Transformers and accelerate, resumed on another rank count."""

import re
import shutil

import pytest

from tests.cluster.launch import ROOT

ENV = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize(
    ("name", "kept", "ranks", "most"),
    [("transformers", ["checkpoint-15"], 1, 1.0), ("accelerate", ["20", "20.done"], 3, 0.2)],
)
def test_it_learns_and_ends_alike_after_a_resume(start, tmp_path, name, kept, ranks, most):
    def loss(ranks, run):
        job = start(ROOT / f"examples/train_{name}.py", ranks, arguments=["--run", run], env=ENV)
        return float(re.search(r"test loss ([\d.]+)", job.wait(180).ok().out)[1])

    whole = loss(2, "whole")
    cut = tmp_path / "cut"
    cut.mkdir()
    for each in kept:
        shutil.move(tmp_path / "whole" / each, cut)
    assert whole < most
    assert loss(ranks, "cut") == pytest.approx(whole, rel=1e-3)
    assert not (cut / "checkpoint-5").exists() and not (cut / "10").exists()
