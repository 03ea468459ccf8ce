"""Which differences between two jobs reproducible mode refuses."""

import pytest

from hpcload import ArgumentError
from hpcload.reproducibility import Reproducibility

NUMPY = "libscipy_openblas 0.3.31 Haswell"
SCIPY = "libscipy_openblas 0.3.30 Haswell"


def test_a_further_blas_is_no_change_but_another_is():
    record = Reproducibility()
    record.conditions = {"BLAS": f"{SCIPY} {NUMPY}"}
    record.resume({"BLAS": NUMPY})
    with pytest.raises(ArgumentError, match="SkylakeX"):
        record.resume({"BLAS": NUMPY.replace("Haswell", "SkylakeX")})
