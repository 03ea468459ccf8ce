"""The Lightning example, resumed on another rank count."""

import re

from tests.cluster.launch import ROOT


def test_it_ends_the_same_after_a_resume_on_another_rank_count(start):
    program = f"""
        import runpy
        sys.path.append({str(ROOT / "examples")!r})
        for job in sys.argv[1:]:
            run, epochs = job.split(":")
            sys.argv[1:] = "--data", "digits", "--epochs", epochs, "--run", run
            runpy.run_module("train_lightning", run_name="__main__")
    """
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    start(program, 2, arguments=["cut:1"], env=env).wait(180).ok()  # its last save is at step 10
    result = start(program, 1, arguments=["cut:3", "whole:3"], env=env).wait(180).ok()
    resumed, whole = re.findall(r"test accuracy ([\d.]+) after (\d+)", result.out)
    assert "Restored all states" in result.out + result.err
    assert resumed == whole and float(whole[0]) > 0.9
