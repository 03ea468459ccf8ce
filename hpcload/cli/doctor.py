"""`hpcload doctor`: print the findings of `survey`, with advice on what to change."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from hpcload.cli.survey import survey
from hpcload.comm.mpi import MPI
from hpcload.comm.world import init
from hpcload.errors import HpcloadError

_HOSTS_SHOWN = 16
_SMALL_SHM = 256 << 20
_ETHERNET = 2e9  # bytes a second: an RDMA fabric in use does better


def _host_advice(host: dict[str, Any]) -> Iterator[str]:
    ranks = len(host["ranks"])
    cpus = {cpu for mask in host["binding"] for cpu in mask}
    if ranks > len(cpus):
        yield "Ranks outnumber their cores. Start fewer ranks on a node, or ask for more cores."
    elif max(map(len, host["binding"])) == 1 and host["cores"] >= 2 * ranks:
        yield (
            "Each rank is bound to one core, which its loader threads share. Use `mpiexec "
            "--bind-to none` or `srun --cpus-per-task=N`."
        )
    if sum(map(len, host["binding"])) > len(cpus) and host["omp_num_threads"] is None:
        yield (
            "Ranks share their cores, and each one's BLAS will start a thread on all of them. Set "
            f"OMP_NUM_THREADS={max(len(cpus) // ranks, 1)}."
        )
    if host["gpus"] and ranks != len(host["gpus"]):
        yield f"On a node the job has {len(host['gpus'])} GPUs and {ranks} ranks. Start one a GPU."
    if host["dev_shm_free"] < _SMALL_SHM:
        yield "/dev/shm is small, and MPI keeps its buffers there. Enlarge it to 256 MiB or more."
    if host["memory"]["free"] < host["memory"]["limit"] // 10:
        yield f"Under a tenth of {host['memory']['set_by']} is free. Ask for more memory."


def advice(found: dict[str, Any]) -> list[str]:
    """Return lines of advice on the findings."""
    hosts = found["hosts"]
    lines = [line for host in hosts for line in _host_advice(host)]
    mpi = found["mpi"]
    if mpi["wheel"] and mpi["passed_over"]:
        lines.append(
            f"The {mpi['wheel']} wheel wins over the MPI in {mpi['passed_over'][0]}, so loading "
            f"that module has no effect. To use it, run `pip uninstall {mpi['wheel']}`."
        )
    if "error" in found["one_sided"]:
        lines.append(found["one_sided"]["error"])
    if found["ranks"] == 1:
        lines.append("This is one rank. Run `hpcload launch -n 2 -- hpcload doctor`.")
    if len({len(host["ranks"]) for host in hosts}) > 1:
        lines.append("Nodes have unequal rank counts, so the fullest sets the pace. Even them out.")
    if len(hosts) > 1:
        largest = found["allreduce"][-1]
        if not all(host["rdma_devices"] for host in hosts):
            lines.append(
                "Some nodes have no RDMA device, so traffic goes over TCP. Keep the store "
                'replicated if it fits, and try compression="bfloat16".'
            )
        elif largest["bytes"] / largest["seconds"] < _ETHERNET:
            lines.append("The RDMA devices seem unused. Use the site's MPI instead of a wheel's.")
    return list(dict.fromkeys(lines))


def _cpu_ranges(cpus: list[int]) -> str:
    """Format CPU numbers as Linux does, such as 0-3,8."""
    starts = [cpu for cpu in cpus if cpu - 1 not in cpus]
    stops = [cpu for cpu in cpus if cpu + 1 not in cpus]
    ranges = []
    for start, stop in zip(starts, stops, strict=True):
        if start == stop:
            ranges.append(str(start))
        else:
            ranges.append(f"{start}-{stop}")
    return ",".join(ranges)


def _lines(found: dict[str, Any]) -> Iterator[str]:
    hosts = found["hosts"]
    yield f"MPI        {found['mpi']['library']}, {found['mpi']['thread_level']}"
    wheel = found["mpi"]["wheel"]
    note = ""
    if wheel:
        note = f", of the {wheel} wheel, which wins over any loaded module"
    yield f"  from     {found['mpi']['file']}{note}"
    yield f"Job        ranks: {found['ranks']:,}, hosts: {len(hosts):,}"
    for host in hosts[:_HOSTS_SHOWN]:
        memory = host["memory"]
        numa = host["numa_nodes"].items()
        bound = zip(host["ranks"], host["binding"], strict=True)
        yield f"Host       {host['name']}, {host['cores']} cores"
        bindings = [f"rank {rank} on {_cpu_ranges(mask)}" for rank, mask in bound]
        nodes = [f"node {node} has {_cpu_ranges(cpus)}" for node, cpus in numa]
        yield f"  binding  {'; '.join(bindings)}"
        yield f"  NUMA     {'; '.join(nodes)}"
        yield (
            f"  memory   {memory['free'] / 2**30:.1f} of {memory['limit'] / 2**30:.1f} GiB free "
            f"({memory['set_by']}), all usable as shared memory; "
            f"/dev/shm has {host['dev_shm_free'] / 2**30:.2f} GiB"
        )
        yield f"  GPUs     {', '.join(host['gpus']) or 'none'}"
        yield f"  RDMA     {', '.join(host['rdma_devices']) or 'none'}"
    if len(hosts) > _HOSTS_SHOWN:
        yield f"           and {len(hosts) - _HOSTS_SHOWN:,} more hosts: see --json"
    for each in found["allreduce"]:
        yield (
            f"Allreduce  {each['bytes'] // 1024:,} KiB in {each['seconds'] * 1e6:,.0f} us "
            f"({each['bytes'] / each['seconds'] / 1e9:.2f} GB/s); MPI's own takes "
            f"{each['mpi_seconds'] * 1e6:,.0f} us"
        )
    reads = found["one_sided"]
    if "error" in reads:
        yield "One-sided  refused"
    else:
        route = "from another node" if reads["remote"] else "through the one node's shared memory"
        yield (
            f"One-sided  {reads['rows']} rows in {reads['seconds'] * 1e6:,.0f} us "
            f"({reads['bytes'] / reads['seconds'] / 1e9:.2f} GB/s), {route}"
        )
    for line in found["advice"] or ["Nothing to change."]:
        yield f"Advice     {line}"


def doctor(as_json: bool) -> int:
    """Return the exit status: 1 if the job cannot even start."""
    try:
        world = init(timeout=120)
    except (HpcloadError, RuntimeError) as error:  # mpi4py raises the latter without a library
        if not isinstance(error, HpcloadError) or MPI.COMM_WORLD.rank == 0:
            if as_json:
                print(json.dumps({"error": str(error)}))
            else:
                print(error, file=sys.stderr)
        return 1
    with world:
        found = survey(world)
        found["advice"] = advice(found)
        if world.rank == 0:
            if as_json:
                print(json.dumps(found, indent=2), flush=True)
            else:
                print("\n".join(_lines(found)), flush=True)
    return 0
