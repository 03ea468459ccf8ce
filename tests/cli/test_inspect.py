import subprocess
import sys

import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hpcload import Field
from hpcload.cli.inspect import inspect
from tests.store.sources.reading import read

PROGRAM = """
import sys
from hpcload.cli.main import main
status = main()
assert "mpi4py.MPI" not in sys.modules
sys.exit(status)
"""


def command(*arguments):
    line = [sys.executable, "-c", PROGRAM, "inspect", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


def opened(line):
    """Return the second argument of the line to copy."""
    source = line.removeprefix("store = hpcload.Store.open(world, ").replace("hpcload.", "")
    return eval(source[:-1], {"Field": Field})


def test_it_lists_the_fields_without_mpi(tmp_path):
    table = pa.table({"ids": [[1], [2, 3]] * 5, "\x1b[2J'": np.ones(10, "f4")})
    pq.write_table(table, path := tmp_path / 'it\'s "a".parquet', row_group_size=4)
    result = command(path)
    lines = result.stdout.splitlines()
    assert result.returncode == 0 and "Parquet, 10 samples in 1 part" in lines[0]
    assert lines[3].split()[:6] == ["ids", "int64", "(10,", "any)", "4", "rows"]
    assert "\x1b" not in result.stdout
    assert list(read(opened(lines[-1]))) == table.column_names


def test_the_line_leaves_out_what_cannot_be_read(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((5, 2)), rest=np.ones(3))
    *lines, last = inspect(str(tmp_path / "a.npz"), None)
    assert "'rest': it runs over 3 rows" in "".join(lines) and list(read(opened(last))) == ["x"]


def test_dimensions_and_times(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("lat", 2), file.createDimension("time", 3)
        file.createVariable("sst", "f4", ("lat", "time"))[:] = 1
        file.createVariable("seen", "f4", ("lat",)).units = "days since 2020-01-01"
    text = "\n".join(inspect(str(path), None))
    assert "over lat, time" in text and "along='time'" in text and "datetime64" in text
    assert "put a glob in quotes" in command(path, path).stderr


def test_raw_files(tmp_path):
    np.arange(3, dtype="u2").tofile(path := tmp_path / "train.bin")
    result = command(path)
    assert result.returncode == 1 and "raw=" in result.stderr and "Traceback" not in result.stderr
    assert read(opened(inspect(str(path), "uint16")[-1]))["train"].tolist() == [0, 1, 2]
