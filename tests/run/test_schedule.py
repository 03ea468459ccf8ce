import pytest

from hpcload import ArgumentError, CosineSchedule


def test_warm_up_then_cosine():
    schedule = CosineSchedule(0.1, min_lr=0.001, warmup_steps=10, total_steps=110)
    rates = [schedule(step) for step in (0, 5, 10, 60, 110, 999)]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.0505, 0.001, 0.001])
    assert CosineSchedule(0.1, total_steps=5)(0) == 0.1


@pytest.mark.parametrize("options", [{"min_lr": 1}, {"warmup_steps": 6}, {"warmup_steps": -1}])
def test_bad_arguments(options):
    with pytest.raises(ArgumentError):
        CosineSchedule(0.1, total_steps=5, **options)
