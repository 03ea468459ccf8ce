import re

from tests.cluster.launch import ROOT


def test_it_beats_persistence_and_climatology_on_held_out_years(start):
    out = (
        start(ROOT / "examples/train_forecast.py", 2, arguments=["--epochs", 6]).wait(180).ok().out
    )
    errors = {name: float(value) for name, value in re.findall(r"(\w+) ([\d.]+) K", out)}
    assert "of 14 held-out" in out
    assert errors["model"] < 0.95 * min(errors["persistence"], errors["climatology"])
