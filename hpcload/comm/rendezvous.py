"""Choose a rendezvous address for `torch.distributed`, under a launcher that sets none."""

from __future__ import annotations

import os
import socket

from hpcload.comm.mpi import MPI


def offer_address(comm: MPI.Intracomm) -> None:
    """Set MASTER_ADDR and MASTER_PORT unless they are set. Collective. Nothing listens there.

    accelerate sees mpiexec's ranks and needs both as soon as TrainingArguments are made.
    """
    if comm.size == 1:
        return
    hosts = comm.gather(socket.gethostname())
    address = None
    if hosts is not None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        on_one_host = len(set(hosts)) == 1
        address = ("127.0.0.1" if on_one_host else hosts[0], port)
    host, port = comm.bcast(address)
    os.environ.setdefault("MASTER_ADDR", host)
    os.environ.setdefault("MASTER_PORT", str(port))
