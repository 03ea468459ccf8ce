"""Jobs that are killed, signalled or stuck in a map."""

import pytest

from tests.store.mapping.test_results import contents

PROGRAM = """
    import contextlib, signal

    def tokenise(rows):
        if 42 in rows["k"] and "SIGNAL" in os.environ:
            os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
        if 88 in rows["k"] and "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(1, b"call\\n")
        return {"tokens": [list(range(k % 7)) for k in rows["k"] if k % 3]}

    world = hpcload.init()
    source = hpcload.Store.from_arrays(world, {"k": np.arange(128 * (world.rank == 0))})
    run = hpcload.Run(world, "run", state={"w": np.zeros(1)})
    with run if "RUN" in os.environ else contextlib.nullcontext():
        source.map(tokenise, to="out", batch_size=2)
    source.map(tokenise, to="unbroken", batch_size=2)
"""


def test_a_stopped_map_goes_on_with_any_rank_count(start, tmp_path):
    stopped = start(PROGRAM, 2, env={"SIGNAL": "SIGUSR1", "RUN": ""}).wait()
    assert stopped.status == 75 and "stopping for SIGUSR1" in stopped.err, str(stopped)
    assert not (tmp_path / "unbroken").exists()
    (tmp_path / "out").rename(tmp_path / "signalled")  # how far it got is up to chance
    assert start(PROGRAM, 1, env={"SIGNAL": "SIGTERM"}).wait().status == 75
    assert start(PROGRAM, 1, env={"KILL": ""}).wait().status not in (0, 75)
    assert not (tmp_path / "out" / "hpcload-map.json").exists()
    last = start(PROGRAM, 3).wait().ok()
    assert "goes on from 68.8%" in last.err
    assert last.out.count("call") == 3 + 20 + 64 + 2 * 3  # each rank repeats a batch of each map
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("stuck", [False, True])
def test_a_long_map_goes_on_and_a_stuck_one_ends(start, stuck):
    program = f"""
        def slow(rows):
            time.sleep({999 if stuck else 0.6} * (rows["k"][0] % 2))
            return rows

        world = hpcload.init(timeout=3)
        source = hpcload.Store.from_arrays(world, {{"k": np.arange(8) * 2 + world.rank}})
        source.map(slow, batch_size=1)
    """
    result = start(program, 2).wait()
    if stuck:
        assert result.status and "on a batch of map, in rows 8 to 8" in result.err, str(result)
    else:
        assert "warning" not in result.ok().err and "rows and" in result.err
