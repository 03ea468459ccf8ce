import subprocess
import sys

import pytest


@pytest.fixture
def command(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "hpcload", *map(str, arguments)]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    return command
