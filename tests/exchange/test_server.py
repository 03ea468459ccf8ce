import contextlib
import time

import numpy as np
import pytest

import hpcload
from hpcload import ParameterServer

pytestmark = pytest.mark.mpi


def filled(value):
    return {"w": np.full((100, 200), value, np.float32), "b": np.full(3, float(value))}


@pytest.fixture(params=[1, 2], ids=["1 server", "2 servers"])
def serve(request, world):
    if request.param > world.size:
        pytest.skip("needs several ranks")
    return lambda **options: ParameterServer(
        world, filled(world.rank), servers=request.param, **options
    )


def test_no_update_is_lost_and_no_pull_is_torn(world, serve):
    with serve(lr=1) as server:
        for k in range(100):
            if k % 10 == 0:
                params, version = server.pull()
                assert version >= k
                assert all((array == -version).all() for array in params.values())
            assert server.push(filled(1), version)
    params, version = server.pull()
    assert version == server.stats().accepted == 100 * world.size
    assert (params["w"] == -100 * world.size).all() and params["w"].dtype == np.float32


def test_stale_pushes_are_refused_whole(world, serve):
    with serve(lr=1, max_staleness=2) as server:
        if world.rank == world.size - 1:
            _, version = server.pull()
            only_w = {"w": filled(1)["w"]}
            assert [server.push(only_w, version) for _ in range(4)] == [True, True, True, False]
            assert not server.push(filled(1), version)
            params, version = server.pull()
            assert (params["w"][0, 0], params["b"][0]) == (-3, 0)
            stats = server.stats()
            assert (stats.versions, stats.refused) == ({"w": 3, "b": 0}, 2)
            assert (stats.max_staleness, stats.mean_staleness) == (2, 1)
            assert sorted(name for names in stats.names for name in names) == ["b", "w"]
            assert all(stats.names) and server.push(filled(1), version)


def test_pushes_in_flight_chosen_names_and_a_new_rate(world, serve):
    with serve(lr=1) as server:
        if world.rank == 0:
            server.lr = 0.5
        world.barrier()
        grads = filled(2)
        pushes = [server.start_push(grads, 0) for _ in range(12)]
        grads["b"][:] = 99
        params, _ = server.pull(["b"])
        assert list(params) == ["b"] and params["b"][0] <= -12 and server.lr == 0.5
        assert all(push.wait() for push in pushes)
    assert server.pull()[0]["b"][0] == -12 * world.size


def test_rounds_close_by_quorum_or_on_request_and_never_mix(world, serve):
    with serve(lr=1, quorum=2) as server:
        if world.rank == world.size - 1:
            server.push(filled(1), 0, weight=10)
            assert not server.ready("w") and server.pull()[0]["b"][0] == 0
            server.push(filled(2), 0, weight=100)
            assert server.ready("w")
            server.push(filled(5), 0)
            assert (server.stats().expected, server.stats().received) == (2, {"w": 1, "b": 1})
            assert server.pull()[0]["b"][0] == pytest.approx(-210 / 110)
            assert server.apply(["b"]) == ["b"] and server.apply("b") == []
            assert server.ready("b") and not server.ready("w")
    np.testing.assert_allclose(server.pull()[0]["w"], -210 / 110 - 5, 1e-6)


def test_a_deadline_closes_a_round(world, serve):
    with serve(lr=1, quorum=9, deadline=0.1) as server:
        if world.rank == world.size - 1:
            server.push(filled(3), 0)
            while not server.ready("b"):
                time.sleep(0.01)
            assert server.pull()[0]["b"][0] == -3


def test_bad_pushes_are_refused_to_their_sender(world, serve):
    with serve(lr=1) as server:
        for grads, message in [
            ({"x": np.ones(3)}, "no array 'x'"),
            ({"b": np.ones(4)}, "shape"),
            ({**filled(1), "w": filled(np.inf)["w"]}, "NaN or infinity"),
        ]:
            with pytest.raises(hpcload.HpcloadError, match=message):
                server.push(grads, 0)
    assert server.pull()[1] == 0 and not server.pull()[0]["b"].any()
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        server.push(filled(1), 0)


def test_servers_serve_while_their_ranks_stay_outside_mpi(world, serve, folder):
    with serve(lr=1) as server:
        if world.rank == world.size - 1:
            assert server.push(filled(1), server.pull()[1])
            (folder / "done").touch()
        while not (folder / "done").exists():
            time.sleep(0.01)


def test_an_open_round_survives_a_checkpoint(world, serve, folder):
    options = {"lr": 1, "quorum": world.size + 1}
    with serve(**options) as server, hpcload.Run(world, folder, state={"server": server}):
        server.lr = 2
        server.start_push(filled(1), 0)
    with (
        ParameterServer(world, filled(7), **options) as server,
        hpcload.Run(world, folder, state={"server": server}),
    ):
        if world.rank == 0:
            assert server.stats().received["w"] == world.size
            server.push(filled(1), 0)
    assert (server.pull()[0]["w"] == -2).all()


def test_bad_versions_and_states_change_nothing(world):
    with ParameterServer(world, {"a": np.ones(1), 7: np.ones(1)}, lr=1, max_staleness=2) as server:
        with pytest.raises(hpcload.ArgumentError, match="pull without 'a'"):
            server.push({"a": np.ones(1)}, server.pull(7)[1])
        with pytest.raises(hpcload.ArgumentError, match="no server state"):
            server.load_state_dict({"version": 1, "params": server.pull()[0]})
        assert server.pull()[0]["a"] == 1
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        server.load_state_dict(server.state_dict())


def test_a_rank_that_exits_well_keeps_serving(world):
    with (
        contextlib.suppress(SystemExit),
        ParameterServer(world, {"w": np.zeros(1)}, lr=1) as server,
    ):
        if world.rank == 0:
            raise SystemExit(0)
        server.push({"w": np.ones(1)}, 0)
    assert server.pull()[0]["w"] == 1 - world.size


def test_a_restored_round_that_is_due_at_once_is_applied(world):
    with ParameterServer(world, {"w": np.zeros(1)}, lr=1, quorum=9) as server:
        if world.rank == 0:
            server.push({"w": np.ones(1)}, 0)
        state = server.state_dict()
    for _ in range(5):
        with ParameterServer(world, {"w": np.zeros(1)}, lr=1, quorum=9, deadline=1e-9) as server:
            server.load_state_dict(state)
        assert server.pull()[0]["w"] == -1
