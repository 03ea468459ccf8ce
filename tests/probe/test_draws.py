import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_aligned_draws_do_not_depend_on_the_rows_or_the_generator():
    program = Path(__file__).with_name("aligned.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
