"""Run the benchmarks, one job at a time. Tables and plots go to benchmarks/results/."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import MARK, plots
from tests.cluster import launch

RESULTS = Path(__file__).parent / "results"
BOTH, SLOW = ("mpich", "openmpi"), {"RATE": "1gbit"}
APART = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}  # a node a rank
APART["MPIR_CVAR_CH4_NETMOD"] = "ofi"
# A module's jobs: the MPI, the ranks on each host, and what to add to the environment.
JOBS: dict[str, list[tuple[str, str, dict[str, str]]]] = {
    "whole_jobs": [("mpich", "1", {"WORK": work}) for work in ("images", "text", "forecast")],
    "accelerators": [("mpich", "1", {})],
    "allreduce": [(mpi, ranks, {}) for ranks in ("2", "1+1") for mpi in BOTH],
    "messages": [("mpich", "16", APART)],
    "sums": [("mpich", "8", {})],
    "gradients": [(mpi, "2", {}) for mpi in BOTH],
    "adam": [("mpich", "1", {})],
    "epoch": [("mpich", "1", {})],
    "transforms": [("mpich", "1", {})],
    "memory": [("mpich", ranks, {}) for ranks in "14"],
    "remote": [(mpi, "1+1", {}) for mpi in BOTH],
    "training": [
        *(("mpich", "2", {"WORK": work}) for work in ("mlp", "large")),
        ("mpich", "1+1", {"WORK": "link", **SLOW}),
    ],
    "trainers": [("mpich", "2", {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"})],
    "batch_norm": [("mpich", "2", {})],
    "with_horovod": [],
    "with_lightning": [("mpich", ranks, {}) for ranks in "12"],
    "traffic": [("mpich", "2+2", {})],
    "bookkeeping": [("mpich", "2", {})],
    "streaming": [(mpi, "1+1", env) for env in ({}, SLOW, {"MEMORY": "1"}) for mpi in BOTH],
    "accuracy": [("mpich", ranks, {}) for ranks in "2435"],
    "formats": [("mpich", "1", env) for env in ({}, {"ONE_CORE": "1"})],
    "format_peers": [("mpich", "1", {})],
    "blocks": [("mpich", "1", {}), ("mpich", "3", {}), ("mpich", "3", APART)],
    "opening": [("mpich", "1", {})],
    "cold_disk": [("mpich", "1", {})],
    "larger": [("mpich", "1", {})],
    "decoding": [("mpich", "1", {"PART": part}) for part in ("folder", "tars", "peers", "memory")],
    "processes": [("mpich", "1", {})],
    "draws": [("mpich", "1", {})],
    "packing": [("mpich", "1", {})],
    "prepared": [("mpich", "1", {})],
    "corpus": [("mpich", "2", {})],
    "orders": [("mpich", "1", {})],
    "windows": [("mpich", ranks, {}) for ranks in ("1", "1+1")],
    "language_model": [("mpich", "2", {})],
    "sharded_step": [("mpich", "2", {"WORK": work}) for work in ("mlp", "gpt2")],
    "device_step": [("mpich", "2", {"WORK": work}) for work in ("mlp", "deep")],
    "sharded_memory": [
        *(("mpich", ranks, {"WORK": "mlp", "CONTENDER": "hpcload"}) for ranks in "48"),
        *(
            ("mpich", "2", {"WORK": work, "CONTENDER": name})
            for work in ("mlp", "gpt2")
            for name in ("hpcload", "DDP", "ZeRO-1", "FSDP2")
        ),
    ],
    "checkpoints": [
        ("mpich", "2", {"WORK": work, "SHARD": shard})
        for work in ("saves", "restore")
        for shard in "10"
    ],
    "startup": [("mpich", "2", {})] * 3,
    "restart": [("mpich", "1", {})],
    "scale": [("mpich", "1", {})],
    "grids": [("mpich", "1", {})],
    "grid_scale": [
        ("mpich", "1", {"KIND": kind, "TIMES": times})
        for kind in ("xarray", "xarray with dask", "patches")
        for times in ("1", "10")
    ],
    # These run within tests/cluster/cloud.
    "cloud_epoch": [("mpich", ranks, {}) for ranks in ("1", "1+1+1")],
    "cloud_loaders": [("mpich", "1", {"PART": part}) for part in ("jpegs", "Parquet", "Zarr")],
    "cloud_cache": [("mpich", "1", {})],
    "cloud_restart": [("mpich", "1", {})],
}
# A choice of jobs: all of a module's, or so many of its first.
Choice = dict[str, int | None]
QUICK: Choice = dict.fromkeys(["allreduce", "gradients", "epoch", "packing"])
QUICK |= dict.fromkeys(["messages", "sums", "adam"])
QUICK |= {"training": 1, "decoding": 1, "sharded_step": 1, "streaming": 2, "startup": 1}
# Those behind docs/performance.md, which run by default.
MANUAL: Choice = {
    "formats": None,
    "format_peers": None,
    "whole_jobs": None,
    "accelerators": None,
    "training": 2,
    "allreduce": None,
    "epoch": None,
    "decoding": 1,
    "sharded_step": 1,
    "device_step": 1,
    "packing": None,
    "prepared": None,
    "cloud_epoch": 1,
    "grids": None,
    "checkpoints": 1,
    "scale": None,
}
LIMIT = 900  # seconds a job


def _horovod() -> Iterator[str]:
    if not (prefix := os.environ.get("HOROVOD")):
        print("Horovod is left out: set HOROVOD to an environment that has it.")
        return
    line = [f"{prefix}/bin/mpiexec", "-n", "2", f"{prefix}/bin/python", "-m"]
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HOROVOD_CYCLE_TIME": "0.1"}
    line.append("benchmarks.with_horovod")
    yield subprocess.check_output(line, text=True, timeout=LIMIT, env={**os.environ, **env})


def _outputs(name: str, most: int | None) -> Iterator[str]:
    if name == "with_horovod":
        yield from _horovod()
    within = []
    if name.startswith("cloud_"):
        if not launch.have_cloud():
            print(f"{name} is left out: it needs namespaces, nginx and MinIO.")
            return
        within = [launch.HERE / "cloud"]
    for mpi, layout, env in JOBS[name][:most]:
        across = "+" in layout and not within
        if across and not launch.have_hosts():
            print(f"{name} on {layout} ranks is left out: namespaces cannot be made here.")
            continue
        env = {**env, "PYTHONPATH": "examples", "GLOO_SOCKET_IFNAME": "eth0" if across else "lo"}
        with tempfile.TemporaryDirectory() as scratch:
            env |= {"SCRATCH": scratch, "LAUNCHED": str(time.time())}
            job = launch.Job(["-m", f"benchmarks.{name}"], layout, mpi, env, within=within)
            yield job.wait(LIMIT).ok().out


def _processor() -> str:
    """Name the processor. A virtual machine may give no more than its family and model."""
    output = subprocess.check_output(["lscpu"], text=True, env={**os.environ, "LC_ALL": "C"})
    facts = dict(map(str.strip, line.split(":", 1)) for line in output.splitlines() if ":" in line)
    numbers = [f"{key} {facts[key]}" for key in ("CPU family", "Model") if key in facts]
    return ", ".join([facts["Model name"], *numbers, f"{len(os.sched_getaffinity(0))} cores"])


def _row(figure: dict[str, Any]) -> str:
    digits = 4 if figure["unit"] == "accuracy" else 3
    times = "; ".join(f"{name} {plots.duration(t)}" for name, t in figure["seconds"].items())
    cells = figure["work"], f"{figure['value']:.{digits}g} {figure['unit']}", times
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Run the modules named, or else those that the manual quotes."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--quick", action="store_true", help="a few figures, in a few minutes")
    parser.add_argument("--all", action="store_true", help="every benchmark, in over an hour")
    args = parser.parse_args()
    choice = MANUAL
    if args.names or args.all:
        choice = dict.fromkeys(JOBS)
    if args.quick:
        os.environ["QUICK"] = "1"  # fewer rounds
        choice = QUICK
    names = args.names or list(choice)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    RESULTS.mkdir(exist_ok=True)
    print(processor := f"On {_processor()}.", end="\n\n", flush=True)
    for name in names:
        outputs = _outputs(name, choice.get(name))
        lines = [line for output in outputs for line in output.splitlines()]
        figures = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
        table = "\n".join(["| Work | Result | Times |\n|---|---|---|", *map(_row, figures)])
        print(f"## {name}\n\n{table}\n", flush=True)
        (RESULTS / f"{name}.md").write_text(f"{processor}\n\n{table}\n", "utf-8")
        plots.draw(figures, processor, RESULTS / f"{name}.png")


main()
