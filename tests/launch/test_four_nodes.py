"""What takes more than two nodes to show. MPICH makes each rank a node."""

import pytest

NODES = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
NODES |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def test_compression_does_not_round_at_every_hop(start):
    program = """
        with hpcload.init() as world:
            assert world.num_nodes == 4
            for algorithm in "auto", "ring":
                values = {"g": np.full(999_999, 1 if world.rank else 256, np.float32)}
                options = {"compression": "bfloat16", "algorithm": algorithm}
                grads = hpcload.Gradients(world, values, **options)
                grads.add(values)
                assert (grads.reduce()["g"] == 65).all()
    """
    start(program, 4, env=NODES).wait().ok()


@pytest.mark.parametrize(("ranks", "nodes"), [(3, 3), (7, 5), (5, 2)])
def test_every_algorithm_of_auto(start, ranks, nodes):
    program = f"""
        with hpcload.init() as world:
            assert world.num_nodes == {nodes}
            for length in 1, 17000, 40000, 100_003, 3_000_001:
                values = np.random.default_rng(0).standard_normal((world.size, length), np.float32)
                mine = values[world.rank].copy()
                for odd in range(world.size) if length < 20000 else ():
                    try:
                        world.allreduce(mine, "max" if world.rank == odd else "sum")
                        raise AssertionError("The calls differ.")
                    except hpcload.MismatchError as error:
                        assert f"rank {{odd}} on" in str(error)
                world.allreduce(mine, "mean")
                np.testing.assert_allclose(mine, values.mean(0), atol=1e-6)
                assert hpcload.check_replicas(world, {{"mine": mine}}) == []
            world._allreducer._staged = None  # shared buffers are reduced where they lie
            for shared in world.empty(1 << 20), world.empty(1 << 20):
                shared[:] = 1
                assert (world.allreduce(shared) == world.size).all()
    """
    env = {"MPIR_CVAR_NOLOCAL": "0", "MPIR_CVAR_NUM_CLIQUES": str(nodes)}
    # Few unexpected messages are kept, so a schedule that runs far ahead would stop.
    start(program, ranks, env=NODES | env | {"FI_TCP_MAX_SAVED": "4"}).wait().ok()


def test_a_rank_that_ends_is_named_in_whichever_world_the_others_wait(start):
    program = """
        first, second = hpcload.init(), hpcload.init()
        if first.rank:
            first.barrier()
    """
    result = start(program, 3, env=NODES).wait(30)
    assert result.status and "rank 0 on" in result.err and "has ended" in result.err
