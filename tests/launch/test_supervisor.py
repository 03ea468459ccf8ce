import os
import re
import signal
import time

import psutil
import pytest

from hpcload.run.report.page import write_report
from tests.cluster import launch
from tests.launch.survival import FAULTY, cases, restarts, survive, unbroken
from tests.launch.trained import TRAIN, pids, weights

TWO = "here", "-n", 2


@cases(("openmpi", "kills"), ("mpich", "host"), ("openmpi", "host"), ("openmpi", "link"))
def test_a_job_that_loses_ranks_ends_as_an_unbroken_one(start, tmp_path, mpi, scenario):
    survive(start, tmp_path, "hosts", mpi, scenario)


def test_a_host_that_fails_twice_is_left_out_and_the_report_says_so(start, tmp_path):
    job = start(
        FAULTY, ("hosts", "-n", 3), arguments=["run", "hang:2:4", "kill:2:8"], env={"TIMEOUT": "3"}
    )
    result = job.wait().ok()
    assert "2 ranks on 1 nodes" in result.out and weights(result.out) == unbroken()[0]
    first, second = restarts(tmp_path / "run")
    assert "has waited" in first["cause"] and first["seconds_lost"] > 3
    assert (first["left_out"], second["left_out"]) == ([], ["node-b"])
    write_report(tmp_path / "run", page := tmp_path / "page.html")
    assert "killed by SIGKILL (going on without node-b)" in page.read_text()
    assert f"{first['seconds_lost'] + second['seconds_lost']:.1f} s." in page.read_text()


def test_ranks_that_abort_while_another_stalls_keep_their_host(start, tmp_path):
    (program := tmp_path / "stall.py").write_text(
        "import os, resource, time\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "if int(os.environ['TORCHELASTIC_RESTART_COUNT']) < 2:\n"
        "    time.sleep(60) if os.environ['RANK'] == '1' else os.abort()\n"
    )
    err = start(program, ("hosts", "-n", 2)).wait().ok().err
    assert "SIGABRT. Restart 2 of 3, on 2 ranks." in err


def test_too_few_hosts_end_it(start):
    layout = "hosts", "-n", 2, "--min-nodes", 2
    result = start(FAULTY, layout, arguments=["run", "host:1:2"]).wait()
    assert result.status not in (0, 99) and "--min-nodes is 2: node-b stopped" in result.err


def test_fewer_ranks_keep_the_global_batch_size(start):
    program = """
        world = hpcload.init()
        loader = hpcload.Loader(world, range(99), batch_size=5)
        if world.rank == 0:
            print("size", loader.global_batch_size, flush=True)
        world.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), 9)
    """
    result = start(program, ("hosts", "-n", 2)).wait().ok()
    assert re.findall(r"size (\d+)", result.out) == ["10"] * 3
    assert result.err.count("keeping the global batch size of 10") == 1


def test_the_saved_size_wins_over_one_worked_out_from_the_ranks(start):
    program = """
        world = hpcload.init()
        assert "HPCLOAD_LAUNCH" not in os.environ
        loader = hpcload.Loader(world, range(99), batch_size=8 // world.size)
        fixed = hpcload.Sampler(96, world.rank, world.size, batch_size=4)
        shared = hpcload.Sampler(96, world.rank, world.size, batch_size=8 // world.size)
        with hpcload.Run(world, "run", state={"loader": loader, "shared": shared}):
            pass
        if world.rank == 1:
            os.kill(os.getpid(), 9)
        world.barrier()
        print("size", loader.global_batch_size, "on", world.size)
        print("samplers", len(fixed), len(next(iter(shared))))
    """
    result = start(program, ("hosts", "-n", 2)).wait().ok()
    assert "size 8 on 1" in result.out and "samplers 12 8" in result.out


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_before_the_run_stops_it_too(start, tmp_path, number):
    program = """
        world = hpcload.init()
        print("loading", flush=True)
        while not os.path.exists("loaded"):
            time.sleep(0.01)
        with hpcload.Run(world, "run", state={}) as run:
            while True:
                run.step()
    """
    (job := start(program, TWO)).until("loading")
    job.process.send_signal(number)
    time.sleep(0.3)
    (tmp_path / "loaded").touch()
    assert job.wait(30).status == 75


@pytest.mark.parametrize(
    ("mpi", "faults", "status", "said"),
    [
        ("openmpi", ["raise:1:4", "raise:1:5", "raise:0:5"], 1, "at step 5: ZeroDivisionError"),
        ("mpich", ["kill:1:1"] * 4, 137, "--restarts is 3: a rank on"),
    ],
)
def test_it_does_not_loop(start, tmp_path, mpi, faults, status, said):
    result = start(FAULTY, TWO, mpi, ["run", *faults]).wait()
    assert result.status == status and said in result.err.splitlines()[-1], str(result)
    assert len((tmp_path / "run.starts").read_text()) == len(faults)
    assert status != 1 or "lambda: 1 / 0" in result.err


def test_the_status_of_a_program_that_refuses_its_arguments_comes_through(start):
    result = start(TRAIN, TWO, arguments=["--no-such-option"]).wait()
    assert result.status == 2 and result.err.count("Restart") == 1, str(result)


@pytest.mark.parametrize(
    ("mpi", "number", "status"),
    [
        ("mpich", signal.SIGUSR1, 75),
        ("mpich", signal.SIGINT, 130),
        ("openmpi", signal.SIGTERM, 75),
        ("openmpi", signal.SIGKILL, -9),
    ],
)
def test_a_signal_ends_it_and_all_its_processes(start, mpi, number, status):
    job = start(TRAIN, TWO, mpi, ["run", "--epochs", 9999, "--pause", 0.01])
    pids(job)
    family = psutil.Process(job.process.pid).children(recursive=True)
    job.process.send_signal(number)
    job.process.wait(30)
    left = psutil.wait_procs(family, 3)[1]
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    result = job.wait()
    assert result.status == status and "Restart" not in result.err, str(result)
    assert ("saved step" in result.err) == (status == 75)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi", "debian"])
def test_ranks_get_their_arguments_cores_and_threads(start, monkeypatch, mpi):
    environment, arguments = launch.environment, [":", "a 'b' $c;", "", "-n"]
    unset = lambda mpi: {k: v for k, v in environment(mpi).items() if k != "OMP_NUM_THREADS"}  # noqa: E731
    monkeypatch.setattr(launch, "environment", unset)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    program = """
        world = hpcload.init()
        mine = sys.argv[1:], len(os.sched_getaffinity(0)), int(os.environ["OMP_NUM_THREADS"])
        if everyone := world.comm.gather(mine):
            print(everyone)
    """
    cpus, out = len(os.sched_getaffinity(0)), start(program, ("hosts", "-n", 3), mpi, arguments)
    expected = [(arguments, cpus, max(cpus // ranks, 1)) for ranks in (2, 2, 1)]
    assert out.wait().ok().out == f"{expected}\n"
