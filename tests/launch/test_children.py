"""Programs that a rank starts."""

import pytest


@pytest.mark.parametrize(
    ("layout", "mpi"), [(("here", "-n", 2, "--restarts", 0), "mpich"), (2, "openmpi")]
)
def test_a_ranks_child_is_a_world_of_one(start, layout, mpi):
    program = """
        import subprocess
        world = hpcload.init()
        if world.rank == 1:
            subprocess.run([sys.executable, __file__], check=True)
        os.write(1, b"%d\\n" % world.allreduce(np.ones(1)).item())
    """
    assert start(program, layout, mpi).wait().ok().out.split() == ["1", "2", "2"]
