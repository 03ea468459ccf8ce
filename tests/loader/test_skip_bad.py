"""With `skip_bad`, batches are those of sound data less the bad rows, on any rank count."""

import errno
import io
import json

import numpy as np
import pytest
from PIL import Image

import hpcload
from hpcload import DataError, Loader, Store
from hpcload.loader.batches import faults
from hpcload.run.report.page import write_report

N = 22
BAD = frozenset({0, 5, 8, 9, 10, 11, 12, 13, 14, 15, 21})  # in order, a batch of 8 is all bad


class Numbers:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return N

    def __getitem__(self, k):
        noise = np.random.normal()
        if k in self.bad:
            raise ValueError(f"<b>no\x1b {k}")
        return {"id": k, "x": noise}


def jitter(bad):
    def transform(sample, rng):
        if sample["id"] in bad:
            raise ValueError("no")
        return {"id": sample["id"], "x": rng.random()}

    return transform


def jpeg(k):
    pixels = np.random.default_rng(k).integers(0, 256, (16, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def store_of(world, **fields):
    fields = {"id": np.arange(N), **fields}
    mine = slice(N * world.rank // world.size, N * (world.rank + 1) // world.size)
    return Store.from_arrays(world, {name: rows[mine] for name, rows in fields.items()})


def make(world, kind, bad, **options):
    if kind == "data set":
        return Loader(world, Numbers(bad), **options)
    if kind == "python":
        return Loader(world, store_of(world), transform=jitter(bad), **options)
    files = [np.frombuffer(jpeg(k)[: -200 if k in bad else None], np.uint8) for k in range(N)]
    steps = [hpcload.decode_image(), hpcload.random_crop(8, 8)]
    return Loader(world, store_of(world, x=files), transform={"x": steps}, **options)


def real_rows(batch):
    valid = batch.get("valid", np.ones(len(batch["id"]), bool))
    return [
        (int(k), x.tolist()) for k, x in zip(batch["id"][valid], batch["x"][valid], strict=True)
    ]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("images", {"workers": 0, "shuffle": False}),
        ("images", {"workers": 2, "shuffle": False, "pad": True}),
        ("images", {"workers": 2, "micro_batch_size": 3, "weights": np.arange(1, N + 1)}),
        ("python", {"workers": 2, "shuffle": False, "pad": True, "micro_batch_size": 2}),
        ("python", {"workers": 0, "cost": np.arange(N), "micro_batch_cost": 40}),
        ("data set", {"shuffle": False}),
        ("data set", {"shuffle": False, "processes": 1, "pad": True}),
    ],
)
def test_only_the_bad_rows_are_missing(world, kind, options):
    options = {"global_batch_size": 8, **options}
    inline = {name: value for name, value in options.items() if name != "processes"}
    sound = make(world, kind, (), **inline)
    with make(world, kind, BAD, skip_bad=len(BAD), **options) as loader:
        assert real_rows(loader.peek()) == [x for x in real_rows(sound.peek()) if x[0] not in BAD]
        for batch, whole in zip(loader, sound, strict=True):
            wanted = [row for row in real_rows(whole) if row[0] not in BAD]
            assert real_rows(batch) == wanted
            assert loader.indices.tolist() == [k for k, _ in wanted]
            if "pad" in options:
                assert batch["x"].shape == whole["x"].shape
            pieces = [
                [row for row in real_rows(piece) if row[0] not in BAD]
                for piece in sound.micro_batches(whole)
            ]
            assert [*map(real_rows, loader.micro_batches(batch))] == [*filter(None, pieces)]


def test_a_compiled_step_and_a_collate_function(alone):
    numba = pytest.importorskip("numba")

    @numba.njit(nogil=True)
    def halve(row, rng):
        if row[0] % 4 == 0:
            raise ValueError("no")
        return row / 2

    store = store_of(alone, x=np.arange(N, dtype=np.float64)[:, None])
    good = [k for k in range(N) if k % 4]
    loader = Loader(alone, store, batch_size=5, shuffle=False, transform={"x": halve}, skip_bad=6)
    assert [2 * x for batch in loader for x in batch["x"][:, 0]] == good
    options = {"batch_size": 8, "micro_batch_size": 4, "shuffle": False, "skip_bad": 11}
    loader = Loader(alone, Numbers(BAD), collate=lambda rows: [x["id"] for x in rows], **options)
    pieces = [list(loader.micro_batches(batch)) for batch in loader]
    assert pieces == [[[1, 2, 3], [4, 6, 7]], [], [[16, 17, 18, 19], [20]]]


def test_the_default_is_an_error_that_names_the_option(alone):
    with pytest.raises(DataError, match=r"sample 0 failed: .*truncated.*skip_bad=n") as raised:
        list(make(alone, "images", BAD, batch_size=4, shuffle=False))
    assert "remove" not in str(raised.value)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_read_is_tried_again_and_is_no_bad_sample(alone, monkeypatch, workers):
    monkeypatch.setattr(faults, "_PAUSES", (0, 0))
    errors = {3: [OSError(errno.EIO, "away"), ConnectionError("away")]}

    class Photos:
        def __len__(self):
            return 8

        def __getitem__(self, k):
            if errors.get(k):
                raise errors[k].pop()
            Image.open(io.BytesIO({1: b"text", 2: jpeg(k)[:-200]}.get(k, jpeg(k)))).load()
            return k

    loader = Loader(alone, Photos(), batch_size=8, shuffle=False, workers=workers, skip_bad=8)
    assert next(iter(loader)).tolist() == [0, 3, 4, 5, 6, 7]
    for error in FileNotFoundError(errno.ENOENT, "gone"), OSError("away"), MemoryError():
        errors[3] = [error] * 20
        with pytest.raises(DataError, match=f"sample 3 failed: {type(error).__name__}") as raised:
            list(loader)
        assert "skip_bad" not in str(raised.value)
    assert loader.state_dict()["skipped"] == [["", [1, 2]]]


@pytest.mark.mpi
def test_one_ranks_failed_read_raises_on_all_and_loses_no_batch(world, monkeypatch):
    monkeypatch.setattr(faults, "_PAUSES", ())
    is_down = True

    def fetch(row, rng):
        if is_down and row == 0:
            raise OSError("away")
        return row

    options = {"global_batch_size": 8, "shuffle": False, "workers": 1, "skip_bad": 1}
    batches = iter(Loader(world, store_of(world), transform={"id": fetch}, **options))
    with pytest.raises(DataError, match="away"):
        next(batches)
    is_down = False
    sums = [int(world.allreduce(np.array([batch["id"].sum()]))[0]) for batch in batches]
    assert sums == [sum(range(k, min(k + 8, N))) for k in range(0, N, 8)]


def test_a_mixtures_samples_count_by_source(alone):
    first = Store.from_arrays(alone, {"id": np.arange(4)})
    second = Store.from_arrays(alone, {"id": np.arange(4, 8)})
    mixed = hpcload.mix({"a": first, "b": second.subset([3, 1])}, {"a": 1, "b": 1})
    loader = Loader(alone, mixed, batch_size=4, transform=jitter({2, 5}), skip_bad=2)
    assert {k for _ in range(3) for batch in loader for k in batch["id"]} == {0, 1, 3, 7}
    assert loader.state_dict()["skipped"] == [["a", [2]], ["b", [1]]]
    mixed = hpcload.mix({"z": first, "b": second.subset([3, 1])}, {"z": 1, "b": 1})
    renamed = Loader(alone, mixed, batch_size=4, transform=jitter({2, 5}), skip_bad=2)
    renamed.load_state_dict(loader.state_dict())
    assert {k for _ in range(3) for batch in renamed for k in batch["id"]} == {0, 1, 3, 7}


@pytest.mark.mpi
def test_the_limit_spans_jobs_and_each_sample_is_logged_once(world, folder, capsys):
    def job(skip_bad):
        options = {"global_batch_size": 4, "shuffle": False, "skip_bad": skip_bad}
        loader = Loader(world, Numbers({5, 10, 11, 21}), **options)
        seen = np.zeros(N, np.int64)
        state = {"loader": loader, "seen": seen}
        with hpcload.Run(world, folder, state=state, save_every=2) as run:
            for batch in loader.steps(12):
                seen += world.allreduce(np.bincount(batch["id"], minlength=N))
                run.step()
        return seen

    for limit, count in (2, 3), (3, 4):
        with pytest.raises(DataError, match=f"{count} different samples .* skip_bad={limit} "):
            job(limit)
    assert job(4).tolist() == [0 if k in (5, 10, 11, 21) else 2 for k in range(N)]
    told = capsys.readouterr().err
    if world.rank:
        assert "left out" not in told
        return
    assert told.count("left out") == 4
    assert "sample 21: ValueError: <b>no\\x1b 21" in told
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    assert [x["sample"] for x in events if x["event"] == "skip"] == [5, 10, 11, 21]
    write_report(folder, folder / "report.html")
    page = (folder / "report.html").read_text()
    assert "left out: 4" in page
    assert "&lt;b&gt;no" in page


def test_a_file_that_has_changed_under_a_data_set_is_no_bad_sample(alone, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(8))
    store = Store.open(alone, {"x": tmp_path / "x.npy"}, placement="mapped")

    class Rows:
        def __len__(self):
            return 8

        def __getitem__(self, k):
            return 1 // int(store[[k]]["x"][0] >= 0)

    loader = Loader(alone, Rows(), batch_size=4, workers=0, skip_bad=8)
    np.save(tmp_path / "x.npy", -np.ones(9, np.int64))
    with pytest.raises(DataError, match=r"x\.npy"):
        next(iter(loader))


def test_a_state_of_a_loader_that_skipped_nothing_resumes(alone):
    strict = Loader(alone, Numbers({5}), batch_size=4, shuffle=False)
    batches = iter(strict)
    next(batches)
    state = strict.state_dict()
    with pytest.raises(DataError, match="skip_bad"):
        next(batches)
    loader = Loader(alone, Numbers({5}), batch_size=4, shuffle=False, skip_bad=1)
    loader.load_state_dict(state)
    assert next(iter(loader))["id"].tolist() == [4, 6, 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_read_is_tried_again_by_default(alone, monkeypatch, workers):
    monkeypatch.setattr(faults, "_PAUSES", (0, 0))
    errors = [OSError(errno.EIO, "away"), TimeoutError("away")]

    def fetch(k, rng):
        if k == 1 and errors:
            raise errors.pop()
        return k

    options = {"batch_size": 4, "shuffle": False, "workers": workers}
    loader = Loader(alone, list(range(N)), transform=fetch, **options)
    assert [k for batch in loader for k in batch] == [*range(N)]


def test_a_transform_that_always_fails_raises_soon_under_any_limit(alone):
    tried = []

    def broken(k, rng):
        tried.append(k)
        raise KeyError("lable")

    loader = Loader(alone, range(10**6), batch_size=4, transform=broken, workers=0, skip_bad=10**6)
    with pytest.raises(DataError, match=r"Every sample .* 'lable'"):
        next(iter(loader))
    assert len(tried) < 3000


@pytest.mark.mpi
def test_ranks_that_ask_different_loaders_raise_at_once(world):
    if world.size == 1:
        pytest.skip("It takes two ranks to differ.")
    options = {"batch_size": 1, "workers": 0, "transform": lambda k, rng: k, "skip_bad": 1}
    loaders = [Loader(world, range(n), **options) for n in (8, 9)]
    with pytest.raises(hpcload.MismatchError, match="skip_bad"):
        next(iter(loaders[world.rank == 0]))


@pytest.mark.mpi
def test_the_mean_gradient_of_a_step_with_no_good_sample_is_0(world):
    loader = Loader(world, Numbers(BAD), global_batch_size=8, shuffle=False, skip_bad=len(BAD))
    grads = hpcload.Gradients(world, {"w": np.zeros(1)})
    means = []
    for batch in loader:
        if len(batch["id"]):
            grads.add({"w": batch["id"].mean(keepdims=True)})
        means.append(grads.reduce()["w"].item())
    assert means == pytest.approx([23 / 6, 0, 18])
