"""Other processes beside a live run."""

import time

import psutil
import pytest

import hpcload

# The rank has a process group of its own, which it or a stand-in for the scheduler signals.
SIGNALLED = """
    import atexit, multiprocessing, signal, subprocess
    kind, name, sender = sys.argv[1:]
    fork = multiprocessing.get_context("fork")
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)

    def signal_all():
        number = getattr(signal, name)
        if sender == "rank":
            os.killpg(os.getpid(), number)
        else:
            program = f"import os; os.killpg({os.getpid()}, {number:d})"
            subprocess.run([sys.executable, "-c", program], start_new_session=True, check=True)

    def dataloader(**options):
        import torch
        return torch.utils.data.DataLoader(range(99), num_workers=1, timeout=20, **options)

    with hpcload.init() as world:
        loader = hpcload.Loader(world, range(40), batch_size=2, processes=int(kind == "processes"))
        if kind == "persistent":
            workers = dataloader(persistent_workers=True)
            iter(workers)
        with hpcload.Run(world, "run", state={"loader": loader}, progress=False) as run:
            other = iter(range(99))
            if kind == "dataloader":
                other = iter(dataloader())
            elif kind == "persistent":
                other = iter(workers)
            elif kind == "pool":
                pool = fork.Pool(1)
                other = (pool.apply_async(os.getpid).get(20) for _ in range(99))
                fork.Process(target=time.sleep, args=[600]).start()  # which the exit waits for
                atexit.register(time.sleep, 0.5)  # a slow exit must not cost the pool its worker
            for batch in loader:
                first = next(other)
                if run.global_step == 2:
                    signal_all()
                    rest = [next(other) for _ in range(9)]
                    assert kind != "pool" or set(rest) == {first}
                    loader.peek()
                    print("went on", flush=True)
                run.step()
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "dataloader SIGTERM rank",
        "dataloader SIGUSR1 scheduler",
        "persistent SIGTERM scheduler",
        "pool SIGTERM rank",
        "pool SIGUSR1 scheduler",
        "processes SIGTERM scheduler",
        "processes SIGUSR1 rank",
    ],
)
def test_workers_outlive_a_signal_to_the_whole_job(start, arguments):
    result = start(SIGNALLED, 1, arguments=arguments.split()).wait(50)
    assert result.status == 75 and "went on" in result.out, str(result)
    assert "saved step 3" in result.err and "Traceback" not in result.err, str(result)


def test_a_child_that_put_a_signal_off_ends_with_a_killed_rank(start):
    job = start(
        """
        import signal, subprocess
        with hpcload.init() as world, hpcload.Run(world, "run", state={}):
            child = os.fork()
            if not child:
                os.setsid()  # beyond the launcher's reach
                os.closerange(0, 1024)
                time.sleep(600)
            subprocess.run([sys.executable, "-c", f"import os; os.kill({child}, 15)"], check=True)
            print(child, "is signalled", flush=True)
            time.sleep(600)
        """,
        1,
    )
    job.until("is signalled")
    child = psutil.Process(int(job.output().split()[0]))
    try:
        assert child.status() != psutil.STATUS_ZOMBIE
        child.parent().kill()
        for _ in range(300):
            if has_ended(child):
                break
            time.sleep(0.1)
        assert has_ended(child)
    finally:
        if not has_ended(child):
            child.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_programs_that_children_run_get_the_signals(start):
    start(
        """
        import multiprocessing, signal, subprocess
        def masks(**options):
            line = ["grep", "-E", "SigBlk|SigIgn", "/proc/self/status"]
            return subprocess.check_output(line, **options)
        expected = masks()
        with hpcload.init() as world, hpcload.Run(world, "run", state={}):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply(masks) == masks(preexec_fn=os.getpid) == masks() == expected
        """,
        1,
    ).wait(50).ok()


def test_a_signal_is_known_before_its_handler_has_run(start):
    start(
        """
        import signal, threading
        seen = []
        def other_thread():  # only the main thread runs Python's handlers
            seen.append(run._preemption.arrived())
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
            seen.append(run._preemption.arrived())
        with hpcload.init() as world, hpcload.Run(world, "run", state={}) as run:
            thread = threading.Thread(target=other_thread)
            thread.start()
            thread.join()
            assert seen == ["", "SIGUSR1"]
        """,
        1,
    ).wait(50).ok()


def test_forked_children_die_of_sigterm_and_hold_no_lock(start):
    start("""
        import multiprocessing, signal
        fork = multiprocessing.get_context("fork")
        with hpcload.init() as world:
            with hpcload.Run(world, "run", state={}) as run:
                for _ in range(5):
                    with fork.Pool(2) as pool:
                        pool.apply_async(time.sleep, [60])
                children = [fork.Process(target=time.sleep, args=[60]) for _ in range(2)]
                for child in children:
                    child.start()
                children[1].terminate()
                children[1].join()
                assert children[1].exitcode == -signal.SIGTERM and not run.preempted()
            with hpcload.Run(world, "run", state={}):
                children[0].kill()
    """).wait(50).ok()


def test_loading_while_a_live_run_prunes(start, tmp_path):
    program = """
        params = {"w": np.zeros(1 << 16)}
        with hpcload.init() as world, hpcload.Run(world, "run", state={"p": params}, keep=1) as run:
            while True:
                params["w"] += 1
                run.save(-params["w"][0])
                print("saved", flush=True)
    """
    (job := start(program, 1)).until("saved")
    seen = [0]
    while len(set(seen)) < 60:
        assert job.process.poll() is None
        w = hpcload.load_checkpoint(tmp_path / "run", best=len(seen) % 2)["p"]["w"]
        assert (w == w[0]).all() and w[0] >= seen[-1]
        seen.append(w[0])
