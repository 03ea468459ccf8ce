"""What an sdist, a git URL and a wheel have carried runs outside the checkout."""

import json

from tests.launch.trained import TRAIN, weights


def test_the_installation_is_whole(start, site):
    env = {"PYTHONPATH": str(site)}
    assert start("print(hpcload.__file__)", 1, env=env).wait().ok().out.startswith(str(site))
    doctor = start(site / "bin/hpcload", arguments=["doctor", "--json"], env=env).wait().ok()
    assert json.loads(doctor.out)["ranks"] == 2
    assert (site / "hpcload/kernels/bins.pyi").exists()


def test_it_gives_the_same_bits_without_avx(start, site):
    env = {"PYTHONPATH": str(site)}
    for flags in [], ["--reproducible"]:
        plain = start(TRAIN, arguments=[f"plain{len(flags)}", *flags], env=env).wait().ok()
        usual = start(TRAIN, arguments=[f"usual{len(flags)}", *flags]).wait().ok()
        assert weights(plain.out) == weights(usual.out)
