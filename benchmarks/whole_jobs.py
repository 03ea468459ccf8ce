"""Whole jobs on 2 ranks, from the launch to the last step, beside DDP with DataLoader.

The programs are in benchmarks/jobs/. WORK chooses one. Their files are in the page cache.
"""

import json
import os
import random
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from benchmarks import MARK, grid_data, jpegs
from benchmarks.measure import OURS, Figure, speed_up
from tests.cluster import launch

ROUNDS = int(os.environ.get("ROUNDS", 3))
IMAGES = 256
CHARACTERS = 160_000
VOCABULARY = 8192
# For all contenders. Or glibc hands a step's tensors back to the kernel, and page faults dominate.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 33)}
FOLDER = Path(os.environ["SCRATCH"])


def write_text(folder: Path) -> None:
    """The documents are pieces of Python's own sources, on all of which a tokenizer is trained."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = [path.read_text("utf-8") for path in paths]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        sources, VOCABULARY, special_tokens=["<end>"], show_progress=False
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    documents = "".join(sources)[:CHARACTERS].split("\n\n\n")
    lines = [json.dumps({"text": text}) for text in documents if text]
    (folder / "text.jsonl").write_text("\n".join(lines))


# A job's title, what writes its files, and its contenders beside ours.
WORKS: dict[str, tuple[str, Callable[[Path], object], list[str]]] = {
    "images": (
        "ResNet-18 on JPEGs",
        lambda folder: jpegs.write(folder, IMAGES),
        ["DDP", "DDP, a worker"],
    ),
    "text": ("A small GPT-2 on text", write_text, ["DDP"]),
    "forecast": (
        "A forecast on Zarr",
        lambda folder: grid_data.weather(folder, months=2, netcdf=False),
        ["DDP, a worker", "DDP, preloaded"],
    ),
}


def run(program: str, contender: str) -> tuple[dict[str, float], int]:
    """Return the seconds of each phase of one job, and its steps."""
    env = {"LAUNCHED": repr(time.time()), "TOKENIZERS_PARALLELISM": "false", **MALLOC}
    job = launch.Job(["-m", f"benchmarks.jobs.{program}", FOLDER, contender], 2, "mpich", env)
    report = json.loads(job.wait(300).ok().out.split(MARK)[1].splitlines()[0])
    return report["seconds"], report["steps"]


def compare(program: str) -> None:
    """Each contender's fastest job stands for it, since a busy host only ever adds time."""
    title, write, others = WORKS[program]
    write(FOLDER)
    names = [OURS, *others]
    jobs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    steps = set()
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(names, len(names)):
            phases, count = run(program, name)
            jobs[name].append(phases)
            steps.add(count)
    assert len(steps) == 1, f"the contenders took {steps} steps"
    fastest = {name: min(each, key=lambda job: sum(job.values())) for name, each in jobs.items()}
    totals = {name: sum(phases.values()) for name, phases in fastest.items()}
    speed_up(f"{title}, {steps.pop()} steps", totals, "DDP")
    for name, phases in fastest.items():
        Figure(f"{title}: {name}", totals[name], "s", phases).tell()


for variable in [name for name in os.environ if name.startswith(("PMI_", "MPI_", "HYDRA_"))]:
    del os.environ[variable]  # of this job's own launcher
compare(os.environ["WORK"])
