PROGRAM = """
    with hpcload.init() as world, hpcload.Run(world, "run", state={}) as run:
        run.register("lr", float, 0.1)
        run.register("note", str, "")
        print("ready", flush=True)
        while not run.changes():
            time.sleep(0.01)
            run.step()
        sys.stdout.write(f"{run.global_step} {dict(run.hyperparameters)}\\n")
"""


def test_a_live_job_refuses_bad_changes_and_takes_a_good_one(start, command):
    job = start(PROGRAM, 3)
    job.until("ready")
    for changes, cause in [
        (["rate=1"], "Registered: lr, note"),
        (["note=fine", "lr=fast"], "'lr' is float, not 'fast'"),
        (["lr"], "NAME=VALUE"),
    ]:
        done = command("set", "run", *changes)
        assert done.returncode == 1 and cause in done.stderr
    done = command("set", "run", "lr=1e-2", "note=a=é $b")
    step = done.stdout.split()[-2].replace(",", "")
    assert job.wait().ok().out.count(f"{step} {{'lr': 0.01, 'note': 'a=é $b'}}") == 3
    assert "has ended" in command("set", "run", "lr=1").stderr


def test_a_killed_job_does_not_answer(start, command):
    job = start(PROGRAM, 1)
    job.until("ready")
    job.kill()
    assert "Nothing changed" in command("set", "run", "lr=1", "--wait", 0.1).stderr
    assert "no run's directory" in command("set", "elsewhere", "lr=1").stderr


def test_values_as_people_type_them(start, command):
    job = start(
        """
        with hpcload.init() as world, hpcload.Run(world, "run", state={}) as run:
            for name, kind in zip("abcdefg", [bool, bool, int, float, str, str, str]):
                run.register(name, kind, kind(1))
            print("ready", flush=True)
            while not run.changes():
                run.step()
            print(list(run.hyperparameters.values()))
        """,
        1,
    )
    job.until("ready")
    assert "'c' is int, not '1.5e0'" in command("set", "run", "c=1.5e0").stderr
    command(
        "set", "run", "a=on", "b=OFF", "e=", "c=1e3", "d", "=", "0.01", "f = x y", "g", "=", "a=b"
    )
    assert "[True, False, 1000, 0.01, '', 'x y', 'a=b']" in job.wait().ok().out
