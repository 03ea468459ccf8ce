import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import launch

EVERYWHERE = pytest.mark.parametrize(
    ("layout", "mpi"), [(2, "mpich"), ("1+1", "mpich"), ("2+1", "openmpi")]
)
needs_hosts = pytest.mark.skipif(not launch.have_hosts(), reason="namespaces cannot be made here")


@EVERYWHERE
def test_an_exception_ends_the_job_though_threads_live(start, layout, mpi):
    program = """
        import threading
        with hpcload.init() as world:
            store = hpcload.Store.from_arrays(world, {"x": np.ones((99, 9))}, placement="sharded")
            threading.Thread(target=time.sleep, args=(999,)).start()
            for batch in hpcload.Loader(world, store, batch_size=2, workers=4):
                1 / (world.rank - 1)
                world.barrier()
    """
    result = start(program, layout, mpi).wait(30)
    assert result.status != 0
    assert re.search(r"rank 1 on \S+ failed.*world.rank - 1.*ZeroDivision", result.err, re.S)


@pytest.mark.parametrize("leave", ["sys.exit(3)", "sys.exit(0)", "pass"])
@pytest.mark.parametrize(("layout", "mpi"), [(2, "mpich"), ("1+1", "openmpi")])
def test_a_rank_that_leaves_early_is_named(start, leave, layout, mpi):
    program = f"""
        world = hpcload.init()
        grads = hpcload.Gradients(world, {{"w": np.ones(3)}})
        if world.rank == 1:
            {leave}
        else:
            grads.reduce()
    """
    result = start(program, layout, mpi).wait(30)
    assert result.status != 0
    assert re.search(r"rank 1 on \S+ has ended.* in grads.reduce", result.err), str(result)


@pytest.mark.parametrize(("layout", "mpi"), [(3, "mpich"), ("1+1", "openmpi")])
def test_ranks_that_handle_an_early_end_of_another_end_cleanly(start, layout, mpi):
    program = """
        world = hpcload.init()
        if world.rank:
            try:
                world.barrier()
            except hpcload.MismatchError:
                print("handled")
    """
    assert "handled" in start(program, layout, mpi).wait(30).ok().out


@EVERYWHERE
def test_a_long_wait_is_warned_of_and_then_ends_the_job(start, layout, mpi):
    program = """
        def dawdle():
            time.sleep(999)
        world = hpcload.init(timeout=3)
        array = world.empty(1 << 16)
        if world.rank == 1:
            dawdle()
        world.allreduce(array)
    """
    result = start(program, layout, mpi).wait(30)
    assert result.status != 0
    missing = r"has waited \d s in world.allreduce.\nMissing: rank 1 on \S+, now at\n.*?in dawdle"
    assert re.search(f"warning: .*?{missing}.*{missing}.*timeout=3", result.err, re.S), str(result)


@EVERYWHERE
def test_a_stopped_rank_is_named(start, layout, mpi):
    program = """
        import signal
        world = hpcload.init(timeout=2)
        if world.rank == 1:
            signal.raise_signal(signal.SIGSTOP)
        world.barrier()
    """
    result = start(program, layout, mpi).wait(40)
    assert result.status != 0
    assert re.search(r"Missing: rank 1 on \S+, (no answer: )?stopped", result.err), str(result)


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_ends_a_job_that_waits_for_data(start, workers):
    job = start(f"""
        world = hpcload.init()
        stuck = lambda sample, rng: (print("stuck", flush=True), time.sleep(999))
        list(hpcload.Loader(world, range(99), batch_size=1, transform=stuck, workers={workers}))
    """)
    job.until("stuck")
    job.process.send_signal(signal.SIGINT)
    result = job.wait(30)
    assert result.status != 0 and "KeyboardInterrupt" in result.err, str(result)


def test_the_mpiexec_of_another_library_is_refused(start):
    if reason := launch.unavailable("openmpi", 2):
        pytest.skip(reason)
    result = start("hpcload.init()", env=launch.environment("openmpi")).wait(30)
    assert result.status != 0 and "made each a world of size 1" in result.err, str(result)


def test_a_program_that_just_ends_ends_cleanly(start):
    program = """
        world = hpcload.init()
        store = hpcload.Store.from_arrays(world, {"x": np.ones((99, 9))}, placement="sharded")
        batches = iter(hpcload.Loader(world, store, batch_size=2, workers=2))
        server = hpcload.ParameterServer(world, {"w": np.ones(3)}, lr=1)
        next(batches)
    """
    assert start(program, "2+1").wait(30).ok().err == ""


def test_sigkill_leaves_nothing_of_ours_in_dev_shm(start):
    job = start("""
        world = hpcload.init()
        held = hpcload.Store.from_arrays(world, {"x": np.ones((999, 99))}), world.empty(1 << 20)
        print(open("/proc/self/maps").read(), "ready", flush=True)
        time.sleep(999)
    """)
    job.until("ready")
    job.kill()
    # By the job's own mappings, since other tests may run beside this one.
    segments = re.findall(r"/dev/shm/\S+", job.output())
    assert segments and not [
        path for path in segments if "mpich" not in path and Path(path).exists()
    ]


def test_more_than_two_to_the_31_elements(start):
    program = """
        world = hpcload.init()
        array = world.empty(2**31 + 5, np.int8)
        array[:] = 0
        for algorithm in "auto", "ring", "mpi":
            array[:: 2**29 + 1] = world.rank + 1
            assert world.allreduce(array, "max", algorithm)[:: 2**29 + 1].tolist() == [2] * 5
    """
    start(program, 2, "openmpi").wait(120).ok()


def test_importing_starts_nothing_and_plain_python_is_one_rank():
    program = (
        "import sys, hpcload\n"
        "assert not {'mpi4py.MPI', 'numba', 'torch'} & sys.modules.keys()\n"
        "assert hpcload.init().size == 1"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_an_exception_is_told_though_pytorch_hooks_them_too(start):
    program = """
        world = hpcload.init()
        hpcload.torch.init_process_group(world)
        1 / (world.rank - 1)
        world.barrier()
    """
    assert re.search(r"rank 1 on \S+ failed.*ZeroDivision", start(program).wait().err, re.S)


def test_a_rank_that_never_reaches_init_ends_the_job(start):
    program = """
        if os.environ["PMI_RANK"] == "1":
            time.sleep(999)
        hpcload.init(timeout=0.3)
    """
    result = start(program).wait(30)
    assert result.status != 0
    assert re.search(r"warning: .* in init.*past the timeout", result.err, re.S), str(result)


STUCK = """
    import signal, threading
    def block(*_):
        print("stuck", flush=True)
        {}
    world = hpcload.init(timeout=1)
"""


@pytest.mark.parametrize(("layout", "workers"), [(1, 0), (2, 2)])
def test_a_loader_that_is_stuck_on_every_rank_says_where(start, layout, workers):
    program = f"""{STUCK.format("threading.Event().wait()")}
    list(hpcload.Loader(world, range(99), batch_size=1, transform=block, workers={workers}))
    """
    result = start(program, layout).wait(30)
    said = r"has waited \d+ s for the loader.\nrank 0 on .*?in block\n"
    assert re.search(f"warning: .*?{said}.*{said}.*timeout=1", result.err, re.S), str(result)
    assert result.status != 0


def test_a_loader_that_is_stuck_with_the_gil_says_where(start):
    program = f"""{STUCK.format("__import__('ctypes').PyDLL(None).sleep(999)")}
    list(hpcload.Loader(world, range(99), batch_size=1, transform=block, workers=1))
    """
    result = start(program, 1).wait(30)
    assert result.status != 0 and re.search("holds the GIL.* in block", result.err, re.S)


def test_a_save_that_is_stuck_says_where(start):
    program = f"""{STUCK.format("time.sleep(999)")}
    with hpcload.Run(world, "run", state={{}}):
        os.fsync = block
    """
    result = start(program, 1).wait(30)
    said = r"for a save.*hpcload-checkpoints at.*in block.*timeout=1"
    assert result.status != 0 and re.search(said, result.err, re.S), str(result)


def test_a_signalled_run_that_reaches_no_step_says_where_and_is_not_restarted(start):
    # In a receive, Python runs no handler.
    program = f"""{STUCK.format("world.comm.recv()")}
    with hpcload.Run(world, "run", state={{}}):
        world.barrier()
        block()
    """
    job = start(program, ("here", "-n", 2))
    job.until("stuck")
    job.process.send_signal(signal.SIGTERM)
    result = job.wait(30)
    assert result.status == 1 and "Restart" not in result.err
    assert re.search("since SIGTERM .*in block.*timeout=1", result.err, re.S), str(result)


def test_a_late_reply_to_a_read_overwrites_nothing(start):
    program = """
        import gc, signal
        world = hpcload.init(timeout=4)
        store = hpcload.Store.from_arrays(world, {"x": np.ones((4, 60000))}, placement="sharded")
        other, _ = world.comm.allgather(os.getpid())[::-1], store[[0, 7]]
        world.barrier()
        if world.rank == 0:
            os.kill(other[0], signal.SIGSTOP)
            time.sleep(0.2)
            try:
                store[[5]]
            except hpcload.DeadlineError:
                print("late")
            gc.collect()
            fresh = [np.zeros(60000) for _ in range(8)]
            os.kill(other[0], signal.SIGCONT)
            assert store[[6]]["x"].all()
            time.sleep(0.2)
            assert not np.any(fresh)
        world.comm.Barrier()
    """
    result = start(program, "1+1").wait(40).ok()
    assert "late" in result.out and "s for a remote read" in result.err, str(result)


def test_an_interrupted_request_to_a_server_leaves_its_reply_to_no_other(start):
    program = """
        import signal
        world = hpcload.init()
        server = hpcload.ParameterServer(world, {"w": np.ones(3)}, lr=1)
        server._serving._on_stats = lambda client: (os.kill(os.getpid(), 2), time.sleep(0.5))
        try:
            server.stats()
        except KeyboardInterrupt:
            server.pull()
    """
    assert "was interrupted, so the ranks are out of step" in start(program, 1).wait(30).err


@pytest.mark.parametrize("layout", ["2", "1+1"])
def test_an_interrupted_sum_leaves_its_data_to_no_other(start, layout):
    program = """
        world, array = hpcload.init(), np.ones(1 << 22)
        call = hpcload.comm.allreduce._reduction(array.shape, array.dtype, "sum", "auto").call
        other = world.broadcast(os.getpid())
        if world.rank:  # passes the sync point, and interrupts the transfer that follows
            world._channel.synchronize(call)
            time.sleep(0.5), os.kill(other, 2), time.sleep(60)
        try:
            world.allreduce(array)
        except KeyboardInterrupt:
            world.allreduce(array)
    """
    assert "cannot run: world.allreduce was interrupted" in start(program, layout).wait(30).err


SHARDED = """
    world = hpcload.init()
    if len(sys.argv) > 1:
        hpcload.store.memory.build.allocate = None  # it must not get as far as loading
    store = hpcload.Store.from_arrays(world, {"x": np.full(2, world.rank)}, placement="sharded")
    assert store[:]["x"].tolist() == [0, 0, 1, 1]
"""


def test_debians_open_mpi_is_told_what_it_needs_for_remote_reads(start):
    result = start(SHARDED, "1+1", "debian", ["early"]).wait(30)
    assert result.status != 0 and "`mpiexec --mca osc ucx`" in result.err, str(result)
    start(SHARDED, ("hosts", "-n", 2), "debian").wait(30).ok()


@needs_hosts
def test_ranks_that_share_no_proc_need_no_room_in_dev_shm_and_a_full_disk_is_named(start):
    program = """
        world = hpcload.init()
        os.makedirs("disk", exist_ok=True)
        if world.local_rank == 0:  # these hosts have their own mounts
            assert not os.system("mount -o remount,size=64m /dev/shm")
            assert not os.system("mount -t tmpfs -o size=8k tmpfs disk")
        world.barrier()
        hpcload.comm.shared._reopen = lambda path, inode: None
        assert world.empty(1 << 26, np.uint8).nbytes
        node = hpcload.init(world.comm.Split(world.node))
        for taken in 8192, 4096:  # no room for the lock, and then none for the events
            if node.rank == 0:
                os.system(f"head -c {taken} /dev/zero > disk/filler")
            try:
                hpcload.Run(node, "disk/run", state={}).__enter__()
            except hpcload.CheckpointError as error:
                print("refused:", "No space left" in str(error), flush=True)
    """
    assert start(program, "2+1").wait().ok().out.count("True") == 6
