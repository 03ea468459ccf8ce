from pathlib import Path

PROGRAM = Path(__file__).with_name("mesh_program.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def test_runs_on_2_by_2_ranks_resume_on_1_by_2_as_one_process(start):
    killed = start(PROGRAM, 4, arguments=["first"], env=LOOPBACK).wait(240)
    assert "all as expected" in killed.out, killed.err
    start(PROGRAM, 2, arguments=["second"], env=LOOPBACK).wait(240).ok()
