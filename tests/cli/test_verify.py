"""`hpcload verify` on small programs, each with one fault or one thing that is no fault."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.cli.programs import numpy_program, torch_program
from tests.cluster import launch

TOKENS = """
x, y = np.repeat(x, batch["tokens"], 0), np.repeat(y, batch["tokens"])
"""
DRAWS = """
x = x * (own.random(x.shape) > 0.2) + np.random.normal(0, random.uniform(0, 1), x.shape)
"""
OWN_GENERATOR = "own = np.random.default_rng(world.rank)"
FROM_CLOCK = """
params["w"][:] = np.random.default_rng(world.broadcast(time.time_ns())).normal(0, 9, size=6)
"""


class Command:
    """Runs the command in a folder, and sees that it leaves no process and no scratch file."""

    def __init__(self, folder):
        self.folder = folder
        self._scratch = folder / "scratch"
        self._scratch.mkdir()

    def start(self, source, *options, command=(sys.executable, "train.py"), mpi="mpich"):
        (self.folder / "train.py").write_text(source)
        line = [sys.executable, "-m", "hpcload", "verify", *map(str, options), "--", *command]
        env = os.environ | launch.environment(mpi) | {"TMPDIR": str(self._scratch)}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": str(self.folder)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(line, cwd=self.folder, env=env, **pipes)

    def finish(self, process, status):
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            process.terminate()
        assert process.returncode == status, output
        assert not list(self._scratch.iterdir())
        left = [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == str(self.folder)]
        assert not left
        return " ".join(output.split())

    def __call__(self, status, source, *options, **how):
        return self.finish(self.start(source, *options, **how), status)


@pytest.fixture
def verify(tmp_path):
    return Command(tmp_path)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_right_but_chaotic_program_agrees_and_the_users_files_stay_as_they_are(verify, tmp_path):
    source = numpy_program(
        before="import tempfile; kept = tempfile.TemporaryDirectory()",
        after="""
params["w"][:] = np.sin(1e9 * params["w"])  # which would blow any rounding up
if run.global_step == 2:
    run.save()
    saved = hpcload.load_checkpoint("run")["params"]["w"]
    assert (saved == params["w"]).all()
""",
    )
    (tmp_path / "train.py").write_text(source.replace("0.1", "0.2"))
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, timeout=90)
    (tmp_path / "export").unlink()
    before = files(tmp_path / "run")
    wrapper = ["sh", "-c", f"{sys.executable} -m train; touch export"]
    output = verify(0, source, command=wrapper)
    assert "1 rank: batches, gradients and state agree." in output
    assert "step 4, and a resume on 3 ranks: batches, gradients and state agree, bit" in output
    assert output.endswith("A resume on 1 rank: batches, gradients and state agree. All agree.")
    assert files(tmp_path / "run") == before
    assert not (tmp_path / "export").exists()


def test_draws_no_seed_a_size_by_rank_and_a_short_loop_are_no_faults(verify, tmp_path):
    source = numpy_program(
        batch="batch_size=17 // world.size",
        before=f"""{OWN_GENERATOR}
params["w"][:] = world.broadcast(np.random.default_rng().normal(size=6))
state["notes"] = {{"ranks": world.size, "seconds": 0.0}}
""",
        loop="batch in loader.steps(5)",
        forward=f"{TOKENS}{DRAWS}weight = len(y)",
        after='state["notes"]["seconds"] = world.broadcast(time.perf_counter() % 0.001)',
    )
    output = verify(0, source, "-n", 2)
    assert "no more steps after step 5" in output
    assert "draws other random numbers than an unbroken run" in output
    assert "differs in every launch: 'notes/seconds'" in output
    assert "the same number of rows" in output
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        pytest.param(
            {"before": OWN_GENERATOR, "forward": TOKENS + DRAWS},
            ["at step 1 on 1 rank", "the gradient of 'w' differs by", "weighted by rows"],
            id="a token mean behind random draws",
        ),
        pytest.param(
            {"forward": "x = 0.7 * x + 0.3 * x[np.random.permutation(len(x))]"},
            ["at step 1 on 1 rank", "Partners"],
            id="partners from one rank",
        ),
        pytest.param(
            {"loop": "k, batch in enumerate(loader.steps(100))", "forward": "lr = 0.1 * 0.999**k"},
            ["at step 5 after a resume on 2 ranks", "state 'params/w'", "`enumerate`"],
            id="a counter outside the state",
        ),
    ],
)
def test_a_fault_is_named(verify, parts, expected):
    output = verify(1, numpy_program(**parts), "-n", 2)
    for text in expected:
        assert text in output


def test_partners_drawn_from_the_global_batch_are_no_fault(verify):
    forward = """
everyones = np.concatenate(world.comm.allgather(x))
x = 0.7 * x + 0.3 * everyones[np.random.permutation(len(everyones))[: len(x)]]
"""
    output = verify(0, numpy_program(forward=forward), "-n", 2, "--steps", 1)
    assert "No resume was tried" in output


def test_draws_that_must_vary_by_row_are_measured_instead(verify):
    forward = "assert len(set(np.random.random(len(y)))) > 1\nx = x + np.random.random((len(y), 1))"
    output = verify(0, numpy_program(forward=forward), "-n", 2, "--steps", 1)
    assert "Random draws were left to differ" in output


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        pytest.param(
            numpy_program(after="assert run.global_step < 3, 'a slip'"),
            [],
            "on 2 ranks the program failed with status 1 after step 3. Its last output:",
            id="an error",
        ),
        pytest.param(
            numpy_program(before=FROM_CLOCK),
            [],
            "even between two launches on 1 rank",
            id="a seed from the clock",
        ),
        pytest.param("import time; time.sleep(99)", ["--timeout", 0.2], "--timeout", id="a hang"),
        pytest.param("", [], "Nothing to compare. The program never used", id="no training"),
    ],
)
def test_what_cannot_be_verified_is_explained(verify, source, options, expected):
    assert expected in verify(2, source, "-n", 2, *options)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["mpiexec", "-n", "2", "python", "train.py"], "leave mpiexec and its options out"),
        (["train.py"], "Put `python` before it"),
    ],
)
def test_a_wrong_command_is_refused(verify, command, expected):
    assert expected in verify(2, "", command=command)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_ctrl_c_leaves_nothing(verify, tmp_path, mpi):
    if launch.unavailable(mpi, 2):
        pytest.skip(launch.unavailable(mpi, 2))
    source = """
import os, pathlib, time, hpcload
hpcload.init().barrier()
pathlib.Path(f"{os.getpid()}.maps").write_text(open("/proc/self/maps").read())
open("begun", "w").close()
time.sleep(99)
"""
    process = verify.start(source, "-n", 2, mpi=mpi)
    deadline = time.monotonic() + 90
    while not (tmp_path / "begun").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    verify.finish(process, 130)
    maps = "".join(path.read_text() for path in tmp_path.glob("*.maps"))
    segments = re.findall(r"/dev/shm/\S+", maps)
    assert segments and not any(map(os.path.exists, segments))


def test_pytorch_with_dropout_no_seed_and_a_sharded_optimizer_agrees(verify):
    output = verify(0, torch_program(), "-n", 2, "--steps", 1)
    assert "1 rank: batches, gradients and state agree" in output
    assert "were replaced by the same ones for every sample" in output


def test_a_token_mean_under_plain_ddp_is_named_despite_dropout(verify):
    before = """
hpcload.torch.init_process_group(world)
model = nn.parallel.DistributedDataParallel(model)
opt = torch.optim.Adam(model.parameters())
"""
    output = verify(1, torch_program(before=before, backward="loss.backward()"), "-n", 2)
    assert "at step 1 on 1 rank" in output
    assert "the gradient of '" in output and "'module." not in output


def test_a_loader_on_a_part_of_the_world_is_not_verified(verify):
    program = numpy_program().replace("init()", "init()\nworld = world.split(world.rank)")
    assert "cannot check a loader on a part of world.split" in verify(2, program, "-n", 2)
