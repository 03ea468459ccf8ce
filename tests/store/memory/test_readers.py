"""A forked process, such as a DataLoader's worker, reads beside its parent and its siblings."""

import pytest

PROGRAM = """
import json, signal, warnings

warnings.simplefilter("ignore")
ROWS = 3000
x = np.arange(ROWS).repeat(40).reshape(ROWS, 40)
path = sys.argv[1]
if path.endswith(".h5"):
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(10, 40))
elif path.endswith(".zarr"):
    import zarr

    zarr.open_group(path, mode="w").create_array("x", data=x, chunks=(10, 40))
else:
    with open(path, "w") as file:
        for row in x.tolist():
            print(json.dumps({"x": row, "text": "-" * 1000}), file=file)


def read(store, seed, count):
    for row in np.random.default_rng(seed).integers(ROWS, size=count).tolist():
        assert store[row]["x"].tolist() == x[row].tolist()


def positions():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    ours = [link for link in links if os.path.realpath(link) == os.path.realpath(path)]
    return {link: os.lseek(int(os.path.basename(link)), 0, os.SEEK_CUR) for link in ours}


world = hpcload.init()
if sys.argv[2] == "patches":
    x = x[:, None]
    fields = {"x": [zarr.open_group(path, mode="r")["x"]]}
    store = hpcload.Store.from_patches(world, fields, (1, 40), cache_bytes=300)
else:
    store = hpcload.Store.open(world, {"x": (path, "x")}, placement="mapped", cache_bytes=300)
with store:
    read(store, 0, 5)
    before = positions()
    assert before or path.endswith(".zarr")
    child = os.fork()
    if not child:
        signal.alarm(30)
        read(store, 1, 20)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert positions() == before
    read(store, 2, 20)
"""


@pytest.mark.parametrize(
    ("name", "kind"),
    [("x.h5", "rows"), ("x.jsonl", "rows"), ("x.zarr", "rows"), ("x.zarr", "patches")],
)
def test_a_fork_reads_and_leaves_the_parents_open_files_alone(start, name, kind):
    start(PROGRAM, 1, arguments=[name, kind]).wait().ok()


def test_forks_that_write_to_a_small_cache_get_their_own_rows(start):
    program = """
    import h5py

    x = np.arange(40, dtype="u1").repeat(1 << 19).reshape(40, -1)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(1, 1 << 19))
    store = hpcload.Store.open(hpcload.init(), "x.h5", placement="mapped", cache_bytes=4 << 20)
    children = []
    for seed in range(8):
        child = os.fork()
        if not child:
            rows = np.random.default_rng(seed).integers(40, size=500).tolist()
            os._exit(not all((store[row]["x"] == row).all() for row in rows))
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    """
    start(program, 1).wait().ok()
