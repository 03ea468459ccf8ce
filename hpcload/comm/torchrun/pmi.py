"""Answer PMI-1, by which MPICH asks its launcher about the other ranks (Flux RFC 13)."""

import select
import socket
from collections.abc import Iterator

from hpcload.comm.torchrun.meeting import LONGEST_PAUSE, EndedError, Meeting
from hpcload.comm.torchrun.place import Place


def _requests(connection: socket.socket, meeting: Meeting) -> Iterator[dict[str, str]]:
    """Yield each request's fields, until the rank hangs up."""
    with connection.makefile() as lines:
        while True:
            # The rank awaits each reply, so no second line hides in the buffer.
            while not select.select([connection], [], [], LONGEST_PAUSE)[0]:
                meeting.check()
            line = lines.readline()
            if not line:
                return
            fields = (word.partition("=") for word in line.split())
            yield {name: value for name, _, value in fields}


def serve(connection: socket.socket, place: Place, meeting: Meeting) -> None:
    """Return once the rank has ended MPI in order, or else raise."""
    fixed = {
        "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
        "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
        "get_appnum": "appnum rc=0 appnum=0",
        "get_my_kvsname": f"my_kvsname rc=0 kvsname=hpcload_{meeting.attempt}",
        "get_universe_size": f"universe_size rc=0 size={place.size}",
    }
    known: dict[str, str] = {}
    unsent: dict[str, str] = {}
    for request in _requests(connection, meeting):
        match request.get("cmd"):
            case command if command in fixed:
                reply = fixed[command]
            case "put":
                unsent[request["key"]] = request["value"]
                known.update(unsent)
                reply = "put_result rc=0"
            case "barrier_in":
                known.update(meeting.exchange(unsent))
                unsent.clear()
                reply = "barrier_out rc=0"
            case "get" if request["key"] in known:
                reply = f"get_result rc=0 value={known[request['key']]}"
            case "get":  # without PMI_process_mapping, MPICH finds the nodes by their names
                reply = "get_result rc=-1 msg=key_not_found"
            case "finalize":
                meeting.leave()
                connection.sendall(b"cmd=finalize_ack rc=0\n")
                return
            case "abort":
                raise EndedError(f"rank {place.rank} has aborted the job")
            case _:
                raise EndedError(f"rank {place.rank} asked for {request}, which needs mpiexec")
        connection.sendall(f"cmd={reply}\n".encode())
    raise EndedError(f"rank {place.rank} has died")
