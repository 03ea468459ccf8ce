"""A resume takes the steps of an unbroken run, whatever other passes the program makes."""

import contextlib
import itertools

import pytest

from hpcload import Loader, Permutation, Run, Sampler

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.parametrize("other", ["held before", "whole within", "short within"])
def test_other_passes_move_no_saved_position(alone, tmp_path, other, stop):
    seen = []
    for end in stop, None:
        loader = Loader(alone, range(16), batch_size=4, workers=0)
        if other == "held before":
            held = iter(loader)
            next(held), next(held)
        with contextlib.suppress(KeyError), Run(alone, tmp_path, state={"l": loader}) as run:
            for _ in loader.epochs(1):
                for batch in loader:
                    if run.global_step == end:
                        raise KeyError
                    seen += batch.tolist()
                    if "within" in other:
                        list(itertools.islice(loader, 3 if "short" in other else None))
                    run.step()
                    if run.global_step == end:
                        run.save()
    assert seen == list(Permutation(16))


@pytest.mark.parametrize("kind", ["loader", "sampler"])
def test_a_pass_abandoned_after_training_is_not_saved(alone, tmp_path, kind):
    seen = []
    for epochs in 1, 1, 2:  # the second job trains on nothing
        batches = Loader(alone, range(16), batch_size=2, workers=0)
        batches = batches if kind == "loader" else Sampler(16, batch_size=2)
        with Run(alone, tmp_path, state={"data": {"train": batches}}) as run:
            for _ in batches.epochs(epochs):
                for batch in batches:
                    seen += list(batch)
                    run.step()
            list(itertools.islice(batches, 3))
    assert seen == [*Permutation(16), *Permutation(16, 0, 1)]


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.parametrize("trained", [0, 1])
def test_a_pass_without_steps_that_preemption_ends_goes_on(alone, tmp_path, trained, stop):
    seen = []
    for _ in range(2):
        loader = Loader(alone, range(16), batch_size=2, workers=0)
        with contextlib.suppress(SystemExit), Run(alone, tmp_path, state={"l": loader}) as run:
            for _ in loader.epochs(trained):
                for _ in loader:
                    run.step()
            for batch in loader:
                seen += batch.tolist()
                run._preemption.reason = "a test" * (len(seen) == 2 * stop)
                if run.preempted():
                    run._preemption.release = lambda _, own=run._preemption.release: own(False)
                    break
            run.save()
    assert seen == list(Permutation(16, 0, trained))


def test_a_break_leaves_the_epochs_though_they_are_kept(alone):
    loader = Loader(alone, range(8), batch_size=8, workers=0)
    epochs = loader.epochs(9)
    for _ in epochs:
        list(loader)
        break
    for epoch in 1, 2:
        assert [batch.tolist() for batch in loader] == [list(Permutation(8, 0, epoch))]
    assert next(epochs) == 3


def test_a_finished_run_stays_finished(world, folder):
    done = []
    for rerun in False, True, True:
        loader = Loader(world, range(8), batch_size=2, workers=0)
        with Run(world, folder, state={"a": {"loader": loader}}) as run:
            assert run.finished == rerun
            for epoch in loader.epochs(9):
                done.append(epoch)
                if epoch == 2:
                    run.finish()
        assert run.finished and next(loader.epochs(9)) == 3
    assert done == [0, 1, 2]
