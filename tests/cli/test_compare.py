"""Which gaps between two launches count, and how they are told."""

import numpy as np
import pytest

from hpcload.cli.verify import wording
from hpcload.cli.verify.compare import COARSE, FINE, Comparison
from hpcload.cli.verify.trace import StepRecord, Trace
from hpcload.probe.plan import LaunchPlan, Step
from hpcload.probe.sketches import sketch

GRADIENT = np.random.default_rng(0).normal(size=1000)


def launch(ranks, factors=(1,) * 8):
    trace = Trace(LaunchPlan("", "", ranks, 8, "rows", {}, []))
    for number, factor in enumerate(factors, 1):
        copies = dict.fromkeys(range(ranks), sketch(GRADIENT * factor))
        trace.steps[Step(1, number)] = StepRecord(gradients={"'w'": copies})
    return trace


def told(leader, alone, tolerance=FINE, noise=None):
    gaps = Comparison(leader, alone, tolerance).differences(noise or {})
    return " ".join(wording.difference(gaps, leader, alone).split()) if gaps else ""


@pytest.mark.parametrize(
    ("factors", "tolerance", "noise", "expected"),
    [
        (
            [1.005] * 8,
            FINE,
            0,
            "step 1 on 1 rank, against 2 ranks: the gradient of 'w' differs by 0.5%",
        ),
        ([1.005] * 8, FINE, 0.002, None),
        ([1.005] * 8, COARSE, 0, None),
        ([1.03] * 8, COARSE, 0, "step 1 "),
        ([1, 1, 1.01, 1, 1, 1, 1, 1], FINE, 0, None),
        ([1, 1, 1.01, 1, 1.03, 1, 1, 1], FINE, 0, "step 5 "),
    ],
)
def test_a_gap_counts_if_it_is_large_or_recurs_beyond_the_noise(
    factors, tolerance, noise, expected
):
    text = told(launch(2, factors), launch(1), tolerance, {("gradient", "'w'"): noise})
    assert expected in text if expected else not text


def test_what_rounding_leaves_of_a_gradient_of_zero_is_no_difference():
    leader = launch(2)
    alone = launch(1)
    for trace, residue in (leader, 1e-8), (alone, -3e-8):
        for record in trace.steps.values():
            record.gradients["'bias'"] = {0: sketch(np.full(9, residue))}
    assert not told(leader, alone)


def test_other_samples_come_before_the_gradients_that_they_change():
    leader = launch(2, [2] * 8)
    alone = launch(1)
    leader.steps[Step(1, 1)].batches["0"].samples = {0: [4, 2], 1: [7]}
    alone.steps[Step(1, 1)].batches["0"].samples = {0: [2, 7, 5]}
    assert "other samples: 3 against 3, with 2 in common" in told(leader, alone)


def test_a_value_that_each_rank_counts_for_itself_is_shown():
    leader = launch(2)
    alone = launch(1)
    leader.steps[Step(1, 2)].state = {"'seen'": {0: sketch(9), 1: sketch(8)}}
    alone.steps[Step(1, 2)].state = {"'seen'": {0: sketch(17)}}
    text = told(leader, alone)
    assert "state 'seen' is 17 against 9 or 8" in text
    assert "The ranks hold different values" in text
