"""What takes more than two nodes to show. MPICH makes each rank a node."""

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
