"""What is said of a file that cannot be read names it, as text."""

import signal
import subprocess
import sys

import pytest

from hpcload import DataError
from tests.store.sources.reading import describe

CRASHING = """
import ctypes, resource, sys
import numpy as np
import hpcload
from hpcload.store.formats.arrays.flat import Flat

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
np.save(sys.argv[1], np.arange(4))
Flat.read = lambda *given: ctypes.string_at(0)
hpcload.Store.open(hpcload.init(), sys.argv[1])
"""


def test_the_last_words_of_a_crash_name_the_file(tmp_path):
    command = [sys.executable, "-c", CRASHING, tmp_path / "\x1bx.npy"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == -signal.SIGSEGV
    assert f"in reading {tmp_path}/\\x1bx.npy" in ended.stderr


def test_control_codes_in_a_name_are_escaped(tmp_path):
    (tmp_path / "é\x1b[2J\n\u202e.npy").write_text("junk")
    with pytest.raises(DataError) as caught:
        describe({"x": tmp_path})
    assert r"é\x1b[2J\n\u202e.npy" in str(caught.value)
