"""Build as users do, and run outside the checkout."""

import json

from tests.launch.trained import TRAIN, weights


def check(start, site):
    env = {"PYTHONPATH": str(site)}
    assert start("print(hpcload.__file__)", 1, env=env).wait().ok().out.startswith(str(site))
    doctor = start(site / "bin/hpcload", arguments=["doctor", "--json"], env=env).wait().ok()
    assert json.loads(doctor.out)["ranks"] == 2
    return env


def test_a_wheel_from_the_sdist_gives_the_same_bits_without_avx(start, builds):
    env = check(start, site := builds["wheel"].result())
    assert (site / "hpcload/kernels/bins.pyi").exists()
    for flags in [], ["--reproducible"]:
        plain = start(TRAIN, arguments=[f"plain{len(flags)}", *flags], env=env).wait().ok()
        usual = start(TRAIN, arguments=[f"usual{len(flags)}", *flags]).wait().ok()
        assert weights(plain.out) == weights(usual.out)


def test_a_git_url(start, builds):
    check(start, builds["git"].result())
