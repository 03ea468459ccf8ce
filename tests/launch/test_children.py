"""Other processes beside a live run."""

import hpcload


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
