"""Where a Run saves, what a rerun takes back, and which loops it refuses."""

import contextlib
import itertools
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hpcload
from hpcload import CheckpointError, Loader, Run, Sampler, load_checkpoint

pytestmark = pytest.mark.mpi


class Crash(Exception):
    pass


def counting(world, n=12, **options):
    return Loader(world, range(n), global_batch_size=2, shuffle=False, workers=0, **options)


def whole(world, batch):
    return sorted(itertools.chain(*world.comm.allgather([int(k) for k in batch])))


def steps_kept(folder):
    return sorted(int(path.name.split("-")[-1]) for path in (folder / "checkpoints").iterdir())


@pytest.fixture
def own_handlers():
    """A Run that stops for a signal ignores further ones."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("crash", ["after the save", "in the next epoch"])
def test_a_scheduler_that_follows_a_save_steps_once_an_epoch(world, folder, crash):
    def job(crash):
        model = torch.nn.Linear(1, 1)
        opt = hpcload.torch.DistributedOptimizer(
            world, model, torch.optim.SGD(model.parameters(), 1)
        )
        halve = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        state = {"model": model, "opt": opt, "halve": halve, "loader": counting(world, 4)}
        with Run(world, folder, state=state) as run:
            for epoch in state["loader"].epochs(3):
                for _ in state["loader"]:
                    if epoch == 2 and crash == "in the next epoch":
                        raise Crash
                    opt.backward(model.weight.sum())
                    opt.step()
                    run.step()
                run.save()
                if epoch == 1 and crash == "after the save":
                    raise Crash
                halve.step()
        return opt.param_groups[0]["lr"]

    with pytest.raises(Crash):
        job(crash)
    assert job(None) == 0.125


@pytest.mark.parametrize("outer", ["epochs", "while"])
def test_a_saved_path_keeps_its_state_and_gains_what_followed(world, folder, outer):
    def job(name, **options):
        loader, own, paths = counting(world, 4), {"passes": 0}, []
        with Run(world, folder / name, state={"loader": loader, "own": own}, **options) as run:
            began = own["passes"]
            for _ in loader.epochs(2) if outer == "epochs" else iter(lambda: own["passes"], 2):
                for _ in loader:
                    run.step()
                paths.append(run.save())
                own["passes"] += 1
        return began, paths

    _, paths = job("main")
    assert [load_checkpoint(path)["own"]["passes"] for path in paths] == [0, 1]
    assert load_checkpoint(folder / "main")["own"]["passes"] == 2
    assert job("branch", start_from=paths[0])[0] == 1


def test_a_rerun_has_a_batch_before_the_code_below_the_pass(world, folder):
    def job(crash):
        loader, last = counting(world, 4), []
        with Run(world, folder, state={"loader": loader}, save_every=1) as run:
            while run.global_step < 2:
                for batch in loader:
                    rows = whole(world, batch)
                    run.step()
                if crash:
                    raise Crash
                last.append(rows)
        return last

    with pytest.raises(Crash):
        job(True)
    assert job(False) == [[2, 3]]


def set_up_job(world, folder, set_up, crash=None, steps=4, **options):
    loader, own = counting(world), {"lr": 1.0, "decay": 1.0, "w": np.zeros(1)}
    state = {"loader": loader, "own": own}
    with (
        contextlib.suppress(Crash),
        Run(world, folder, state=state, save_every=1, **options) as run,
    ):
        set_up(own)
        for _ in loader.steps(steps):
            if run.global_step == crash:
                raise Crash
            own["w"] += own["lr"]
            own["lr"] *= 0.5
            run.step()
    return own["lr"], own["w"].item(), own["decay"]


@pytest.mark.parametrize(
    "set_up",
    [
        lambda own: own.update(lr=own["lr"] * 4),
        lambda own: own.update(lr=1.0),
        lambda own: own["w"].__imul__(3),
    ],
    ids=["scaled", "set to what it was", "no change at first"],
)
def test_code_before_the_loop_takes_effect_once(world, folder, set_up):
    for crash in 1, 3:
        set_up_job(world, folder / "cut", set_up, crash)
    assert set_up_job(world, folder / "cut", set_up) == set_up_job(world, folder / "whole", set_up)


def test_a_new_setting_before_the_loop_stays(world, folder):
    set_up_job(world, folder, lambda own: None, crash=2)
    assert set_up_job(world, folder, lambda own: own.update(decay=0.5, lr=8.0)) == (2, 13.5, 0.5)


def test_what_a_branch_sets_stays_and_is_not_set_again(world, folder):
    def set_up(own):
        own["lr"] *= 16
        own["w"] *= 2

    set_up_job(world, folder / "main", lambda own: None, steps=2)
    set_up_job(world, folder / "branch", set_up, crash=3, start_from=folder / "main")
    assert set_up_job(world, folder / "branch", set_up, start_from=folder / "main") == (1, 9, 1)


def test_a_finished_run_does_not_repeat_the_code_after_its_loop(world, folder):
    for _ in range(3):
        loader, w = counting(world, 4), np.ones(1)
        with Run(world, folder, state={"loader": loader, "w": w}) as run:
            for _ in loader.steps(2):
                run.step()
            w *= 2
        assert w == 2 and steps_kept(folder) == [2]


def test_a_finished_run_may_save_after_its_loop_again(world, folder):
    for tag in "first", "first", "new":
        loader, own = counting(world, 4), {"scores": [], "tag": "first"}
        with Run(world, folder, state={"loader": loader, "own": own}) as run:
            for _ in loader.steps(2):
                run.step()
            own["scores"].append(1)
            own["tag"] = tag
            assert load_checkpoint(run.save())["own"] == {"scores": [1], "tag": tag}
        assert own == {"scores": [1], "tag": tag}


def skipping(run, loader, other, trace):
    yield from loader.steps(2)
    loader.skip(3)
    yield from loader.steps(9)


def in_chunks(run, loader, other, trace):
    while run.global_step < 9:
        yield from loader.steps(run.global_step // 3 * 3 + 3)
        trace.append("below")


def by_random_tasks(run, loader, other, trace):
    endless = [itertools.chain.from_iterable(itertools.repeat(each)) for each in (loader, other)]
    while run.global_step < 9:
        yield next(endless[np.random.randint(2)])


def with_a_look_by_one_rank(run, loader, other, trace):
    for _ in loader.epochs(2):
        if run._world.rank == 0:
            next(iter(loader))
        yield from loader


def to_a_last_step(run, loader, other, trace):
    for _ in loader.epochs(9):
        for batch in loader:
            yield batch
            if run.global_step >= 8:
                return


LOOPS = [skipping, in_chunks, by_random_tasks, with_a_look_by_one_rank, to_a_last_step]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_signal_at_any_step_changes_nothing(world, alone, folder, own_handlers, loop):
    def job(world, name, stop=None):
        np.random.seed(0)
        loader = Loader(world, range(12), global_batch_size=2, workers=0)
        state = {"loader": loader, "other": counting(world, 4), "trace": []}
        with Run(world, folder / name, state=state, save_seconds=None) as run:
            for batch in loop(run, *state.values()):
                state["trace"].append(whole(world, batch))
                if run.global_step + 1 == stop:
                    run._preemption.reason = "a test"
                run.step()
        return state["trace"]

    expected = job(world, "whole")
    for stop in range(1, 9):
        try:
            found = job(world, f"{stop}", stop)
        except SystemExit:
            world.barrier()
            ranks = world if stop % 2 else alone
            found = job(ranks, f"{stop}") if ranks is world or world.rank == 0 else expected
        assert found == expected, stop


@pytest.mark.parametrize("wrapped", [False, True])
def test_saves_wait_for_gradients_that_are_accumulated_by_hand(world, folder, wrapped):
    def job(crash):
        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.zero_()
        opt = torch.optim.SGD(model.parameters(), 1)
        opt = hpcload.torch.DistributedOptimizer(world, model, opt) if wrapped else opt
        state = {"model": model, "opt": opt, "loader": counting(world)}
        with Run(world, folder, state=state, save_every=1) as run:
            for _ in state["loader"].steps(6):
                if run.global_step == crash:
                    raise Crash
                model.weight.sum().backward()
                if run.global_step % 3 == 2:
                    opt.step()
                    opt.zero_grad()
                run.step()
        return model.weight.item()

    for crash in 2, 5:
        with pytest.raises(Crash):
            job(crash)
    assert steps_kept(folder) == [3] and job(None) == -6


def test_a_layer_that_the_top_of_an_epoch_thaws_stays_frozen_for_the_rest_of_it(world, folder):
    def job(crash):
        model, loader, modes = torch.nn.Sequential(torch.nn.Dropout()), counting(world, 6), []
        with Run(world, folder, state={"model": model, "loader": loader}, save_every=1) as run:
            for _ in loader.epochs(2):
                model.train()
                for _ in loader:
                    if run.global_step == crash:
                        raise Crash
                    modes.append(model[0].training)
                    model[0].eval()
                    run.step()
        return modes

    with pytest.raises(Crash):
        job(2)
    assert job(None) == [False, True, False, False]


@pytest.mark.parametrize("n", [4, 20])
@pytest.mark.parametrize("each_step", [1, 2])
def test_what_workers_have_prefetched_is_trained_on_after_a_crash(alone, tmp_path, n, each_step):
    def job(crash):
        sampler, seen = Sampler(n, batch_size=1, shuffle=False), []
        batches = DataLoader(range(n), batch_sampler=sampler, num_workers=1, prefetch_factor=5)
        with Run(alone, tmp_path, state={"sampler": sampler, "seen": seen}, save_every=1) as run:
            for _ in sampler.epochs(2):
                for batch in batches:
                    if len(seen) == crash:
                        raise Crash
                    seen += batch.tolist()
                    if len(seen) % each_step == 0:
                        run.step()
        return seen

    with pytest.raises(Crash):
        job(2 * n - 1)
    assert each_step == 2 or load_checkpoint(tmp_path)["seen"][-1] == n - 2
    assert job(None) == [*range(n)] * 2


def test_a_loader_within_the_programs_own_object_resumes(world, folder):
    class Trainer:
        def __init__(self):
            self.loader, self.seen = counting(world), []

        def state_dict(self):
            return {"data": self.loader.state_dict(), "seen": list(self.seen)}

        def load_state_dict(self, state):
            self.loader.load_state_dict(state["data"])
            self.seen = list(state["seen"])

    for crash in 3, None:
        trainer = Trainer()
        batches = iter(trainer.loader)  # begun before the Run restores it
        run = Run(world, folder, state={"trainer": trainer}, save_every=1)
        with contextlib.suppress(Crash), run:
            for batch in batches:
                trainer.seen += whole(world, batch)
                if run.global_step == crash:
                    raise Crash
                run.step()
    assert trainer.seen == list(range(12))


def test_inference_goes_on_after_its_last_save(world, folder):
    began = []
    for crash in 6, None:
        loader, out = counting(world), []
        with contextlib.suppress(Crash), Run(world, folder, state={"l": loader, "out": out}) as run:
            began.append(len(out))
            for batch in loader:
                out += whole(world, batch)
                run.save()
                if len(out) == crash:
                    raise Crash
    assert (began, out) == ([0, 6], list(range(12)))


@pytest.mark.parametrize("kind", ["pass", "next", "epochs", "steps", "sampler", "zipped"])
def test_a_loader_outside_the_state_is_refused(world, folder, kind):
    loader, inside = counting(world), counting(world)
    batches = {
        "pass": lambda: loader,
        "next": lambda: (next(iter(loader)) for _ in range(9)),
        "epochs": lambda: (list(loader) for _ in loader.epochs(9)),
        "steps": lambda: loader.steps(9),
        "sampler": lambda: Sampler(12, batch_size=2),
        "zipped": lambda: zip(inside, loader, strict=True),
    }[kind]
    refused = pytest.raises(CheckpointError, match=r"Step [12] trains on a loader that is not in")
    with refused, Run(world, folder, state={"inside": inside}) as run:
        for _ in batches():
            run.step()


@pytest.mark.parametrize("steps", [0, 3])
def test_a_replaced_loader_is_refused(world, folder, steps):
    state = {"loader": counting(world)}
    refused = pytest.raises(CheckpointError, match=r"state\['loader'\] has been replaced")
    with refused, Run(world, folder, state=state) as run:
        state["loader"] = counting(world, 8)
        for _ in state["loader"].steps(steps):
            run.step()


def test_training_in_a_second_pass_is_refused(world, folder):
    loader = counting(world)
    refused = pytest.raises(CheckpointError, match="Step 7 trains on a second pass over 'loader'")
    with refused, Run(world, folder, state={"loader": loader}) as run:
        for _ in loader.epochs(1):
            for _ in itertools.chain(loader, loader):
                run.step()


def test_batches_from_another_thread_are_refused(alone, tmp_path):
    loader = counting(alone)
    refused = pytest.raises(CheckpointError, match="through another thread")
    with refused, Run(alone, tmp_path, state={"loader": loader}) as run:
        thread = threading.Thread(target=lambda: next(iter(loader)))
        thread.start()
        thread.join()
        run.step()


def test_each_ranks_own_loss_is_refused(world, folder, several):
    with Run(world, folder, state={}) as run:
        with pytest.raises(hpcload.ArgumentError, match=r"metrics\.reduce\(\)"):
            run.save(loss=world.rank)
        run.save(loss=3 if world.rank == 1 else None)
    assert run.best_loss == 3


def test_a_look_by_one_rank_holds_up_no_save(world, folder):
    for crash in 8, None:
        loader, seen = counting(world), []
        run = Run(world, folder, state={"loader": loader, "seen": seen}, save_every=1)
        with contextlib.suppress(Crash), run:
            while run.global_step < 12:
                if world.rank == 0:
                    next(iter(loader))
                for batch in loader:
                    seen += whole(world, batch)
                    if run.global_step == crash:
                        raise Crash
                    run.step()
    assert seen == [*range(12)] * 2


@pytest.mark.parametrize("outer", ["steps", "pass", "next"])
def test_a_signal_stops_the_job_after_the_whole_body(world, folder, own_handlers, outer):
    def job(stop):
        loader, seen = counting(world), []
        batches = {"steps": loader.steps(6), "pass": loader}.get(outer)
        one_by_one = (next(iter(loader)) for _ in iter(seen.__len__, 12))
        with Run(world, folder, state={"loader": loader, "seen": seen}) as run:
            for batch in batches or one_by_one:
                if run.global_step == stop and world.rank == 0:
                    os.kill(os.getpid(), signal.SIGUSR1)
                run.step()
                seen += whole(world, batch)
        return seen

    with pytest.raises(SystemExit, match="75"):
        job(2)
    assert load_checkpoint(folder)["seen"] == list(range(6))
    assert job(None) == list(range(12))


@pytest.mark.parametrize("where", ["top", "bottom"])
def test_asking_for_preemption_outside_the_pass_repeats_no_code(world, folder, own_handlers, where):
    def job(stop):
        loader, trace = counting(world, 4), []

        def place(name, epoch):
            trace.append(name)
            if (name, epoch) == stop:
                os.kill(os.getpid(), signal.SIGUSR1)
            if run.preempted():
                run.save()
            trace.append(f"after {name}")

        with Run(world, folder, state={"loader": loader, "trace": trace}) as run:
            for epoch in loader.epochs(3):
                place("top", epoch)
                for _ in loader:
                    run.step()
                place("bottom", epoch)
        return trace, run.global_step

    with pytest.raises(SystemExit, match="75"):
        job((where, 1))
    assert job(None) == (["top", "after top", "bottom", "after bottom"] * 3, 6)


def test_an_error_after_a_signal_ends_the_job_as_preempted(alone, tmp_path, own_handlers):
    with pytest.raises(SystemExit, match="75"), Run(alone, tmp_path, state={}):
        os.kill(os.getpid(), signal.SIGTERM)
        raise RuntimeError("a worker has died")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_cycle_is_refused_once_it_repeats_what_it_has_kept(world, folder, zipped):
    state = {"small": counting(world, 6), "large": counting(world, 20)}
    batches = itertools.cycle(state["small"])
    with (
        pytest.raises(CheckpointError, match="pass over 'small' has run out"),
        Run(world, folder, state=state, progress=False) as run,
    ):
        for _ in zip(state["large"] if zipped else range(10), batches, strict=False):
            run.step()
    assert run.global_step == (4 if zipped else 5)


def test_a_loader_may_begin_again_beside_another_and_one_step_may_follow_a_pass(world, folder):
    state = {"small": counting(world, 6), "large": counting(world, 20)}
    endless = itertools.chain.from_iterable(itertools.repeat(state["small"]))
    with Run(world, folder, state=state, progress=False) as run:
        for _ in range(2):
            for _ in zip(state["large"], endless, strict=False):
                run.step()
            run.step()
    assert run.global_step == 22
