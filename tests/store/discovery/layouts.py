"""Write small data sets, in which each file or row tells what it is."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def files(root, *names):
    """Write files that hold their own names."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def part(path, values, key="y"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".csv":
        path.write_text("".join(f"{cell}\n" for cell in [key, *values]))
    else:
        pq.write_table(pa.table({key: values}), path)
    return path


def parts(root, *names):
    for number, name in enumerate(names):
        part(root / name, [number])
