import pytest

from hpcload.comm.launch import fitting_plugin

CRAY = "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)"
MPICH = "MPICH Version: 5.0.2\nMPICH configure: --with-device=ch4:ucx,ofi --with-pm=hydra"


@pytest.mark.parametrize(
    ("version", "default", "plugin"),
    [
        (CRAY, "cray_shasta", "cray_shasta"),
        (CRAY, "none", "cray_shasta"),
        (CRAY, "pmi2", "pmi2"),
        (MPICH, "cray_shasta", "pmi2"),
        (MPICH, "pmix", "pmi2"),
        (f"{MPICH} --with-pmix=/usr", "pmix_v4", "pmix_v4"),
        ("Open MPI v5.0.11", "pmix_v3", "pmix_v3"),
        ("Open MPI v5.0.11", "pmi2", "pmix"),
    ],
)
def test_the_sites_default_is_kept_if_it_fits(version, default, plugin):
    assert fitting_plugin(version, default) == plugin
