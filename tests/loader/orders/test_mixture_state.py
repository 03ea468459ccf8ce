"""A mixture resumes by its sources' names."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from hpcload import ArgumentError, Field, Loader, Run, Store, mix
from hpcload.run.report.page import write_report

STORED = Path(__file__).parents[2] / "stored/mixture-states.json"
ROWS = {"a": range(23), "b": range(100, 111), "c": range(200, 217), "d": range(300, 305)}


def store(world, rows, **options):
    mine = np.array_split(np.array(rows), world.size)[world.rank]
    return Store.from_arrays(world, {"y": mine}, **options)


def mixture(world, names, **options):
    return mix({k: store(world, ROWS[k], **options) for k in names}, dict.fromkeys(names, 1))


def loader_of(world, names, state=None, **options):
    loader = Loader(world, mixture(world, names), global_batch_size=4, seed=5, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    return loader


def flat(batches):
    return [y for batch in batches for y in batch["y"].tolist()]


def own(ys, name):
    return [y for y in ys if y in ROWS[name]]


def check_orders(world, ys, **options):
    """Each source must follow the order that it has in an unbroken run over all of them."""
    unbroken = flat(loader_of(world, "abcd", **options).steps(len(ys) + 8))
    for name in ROWS:
        assert own(ys, name) == own(unbroken, name)[: len(own(ys, name))]


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"shuffle": "blocks"}, {"drop_last": True}]
)
@pytest.mark.parametrize("stride", [3, 7, 9])
def test_sources_come_and_go_with_no_repeat_or_gap(alone, options, stride):
    ys, state, codes = [], None, set()
    for job, names in enumerate(["ba", "cab", "c", "db", "abcd", "d", "ca"], 1):
        loader = loader_of(alone, names, state, **options)
        batches = [*loader.steps(job * stride)]
        assert len(batches) == stride
        assert all(any(y in ROWS[name] for name in names) for y in flat(batches))
        codes |= {(y // 100, k) for b in batches for y, k in zip(b["y"], b["source"], strict=True)}
        ys += flat(batches)
        state = loader.state_dict()
    check_orders(alone, ys, **options)
    assert codes == {(1, 0), (0, 1), (2, 2), (3, 3)}


def test_the_order_of_the_dict_changes_no_sample(alone):
    wanted = flat(loader_of(alone, "abc").steps(30))
    for names in itertools.permutations("abc"):
        first = loader_of(alone, names)
        ys = flat(first.steps(5))
        assert ys + flat(loader_of(alone, names[::-1], first.state_dict()).steps(30)) == wanted


def test_the_mixture_tells_the_codes_that_it_keeps(alone, capfd):
    data = mixture(alone, "cb")
    Loader(alone, data, batch_size=4, seed=5).load_state_dict(loader_of(alone, "ab").state_dict())
    assert data.fields["source"].categories == ("a", "b", "c")
    assert data.column("source").tolist() == [2] * 17 + [1] * 11
    assert "('a', 'b', 'c')" in capfd.readouterr().err


def test_a_validation_mixture_keeps_the_codes_of_the_one_that_is_resumed(alone):
    validation = Loader(alone, mixture(alone, "cb"), batch_size=8)
    unlike = mixture(alone, "bc")
    loader_of(alone, "cb", loader_of(alone, "ab").state_dict())
    for batch in validation:
        assert (batch["source"] == batch["y"] // 100).all()
    assert unlike.fields["source"].categories == ("b", "c")


def test_processes_that_have_started_get_the_codes(alone, tmp_path):
    job(alone, tmp_path, "ab", "steps", 2)
    with loader_of(alone, "ba", processes=1, transform=lambda sample, _: sample) as loader:
        loader.peek()
        with Run(alone, tmp_path, state={"loader": loader, "ys": []}) as run:
            for batch in loader.steps(4):
                assert (batch["source"] == batch["y"] // 100).all()
                run.step()


@pytest.mark.parametrize(("names", "left"), [("abc", [31, 51]), ("a", [3, 23]), ("b", [11])])
def test_the_epoch_under_way_takes_the_new_length(alone, names, left):
    first = loader_of(alone, "ab")
    ys = flat(first.steps(5))
    loader = loader_of(alone, names, first.state_dict())
    epochs = [flat(loader) for _ in loader.epochs(2)]
    assert [len(each) for each in epochs] == left
    check_orders(alone, [*ys, *itertools.chain(*epochs)])


def test_a_skip_goes_on_past_the_new_end(alone):
    first = loader_of(alone, "ab")
    flat(first.steps(5))
    wanted = flat(loader_of(alone, "b", first.state_dict()).steps(12))
    loader = loader_of(alone, "b", first.state_dict())
    loader.skip(2)
    assert flat(loader.steps(10)) == wanted[8:]


def test_a_renamed_source_goes_on(alone):
    first = loader_of(alone, "ab")
    flat(first.steps(5))
    stores = {"z": store(alone, ROWS["a"]), "b": store(alone, ROWS["b"])}
    data = mix(stores, {"z": 1, "b": 1})
    loader = Loader(alone, data, batch_size=4)
    loader.load_state_dict(first.state_dict())
    assert flat(loader.steps(20)) == flat(first.steps(20))
    assert data.fields["source"].categories == ("z", "b")


@pytest.mark.parametrize("rows", [range(100, 112), [*range(100, 105), 7, *range(106, 111)]])
@pytest.mark.parametrize("between", ["ab", "a"])
def test_changed_data_is_refused_by_name(alone, rows, between):
    state = loader_of(alone, between, loader_of(alone, "ab").state_dict()).state_dict()
    data = mix({"a": store(alone, ROWS["a"]), "b": store(alone, rows)}, {"a": 1, "b": 1})
    with pytest.raises(ArgumentError, match=r"Source 'b' .* give new files a new name"):
        Loader(alone, data, batch_size=4).load_state_dict(state)


def test_sources_are_known_among_any_number_of_others(alone):
    whole = store(alone, range(1000))
    views = {str(k): whole.subset(slice(k, k + 100)) for k in range(70)}
    state = None
    for names in ["3"], [*views], ["3", "69"]:
        data = mix({name: views[name] for name in names}, dict.fromkeys(names, 1))
        loader = Loader(alone, data, batch_size=20)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()
    assert sum(each["taken"] for each in state["mixture"]["sources"]) == 60


def test_a_mixture_and_a_store_refuse_each_others_states(alone):
    loaders = loader_of(alone, "a"), Loader(alone, store(alone, ROWS["a"]), batch_size=4)
    for one, other in itertools.permutations(loaders):
        with pytest.raises(ArgumentError, match="another data set"):
            one.load_state_dict(other.state_dict())


def test_old_classes_keep_their_codes(alone, tmp_path):
    labels = {"a": ["cat", "dog"], "b": ["dog", "fox"], "c": ["ant", "cat"]}
    for name, each in labels.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(["y", *each * 3]))

    def resumed(names, state=None, categories=True):
        fields = {k: Field(tmp_path / f"{k}.csv", "y", categories=categories) for k in names}
        stores = {k: Store.open(alone, {"y": field}) for k, field in fields.items()}
        loader = Loader(alone, mix(stores, dict.fromkeys(names, 1)), batch_size=2)
        if state:
            loader.load_state_dict(state)
        return loader.state_dict()

    state = resumed("a", resumed("ab", resumed("a")))
    with pytest.raises(ArgumentError, match=r"'cat'.*categories=\['cat', 'dog', 'fox', 'ant'\]"):
        resumed("abc", state)
    with pytest.raises(ArgumentError, match="Code 0 of field 'y' meant 'cat'"):
        resumed("b", state)
    for names in "abc", "b":
        resumed(names, state, ["cat", "dog", "fox", "ant"])


@pytest.mark.mpi
@pytest.mark.parametrize("costed", [False, True])
def test_other_sources_on_other_ranks(world, alone, joined, costed):
    first = loader_of(alone, "ab")
    flat(first.steps(5))
    options = {"cost": np.arange(28) % 5} if costed else {}
    data = mixture(world, "cb", placement="sharded")
    loader = Loader(world, data, global_batch_size=4, **options)
    loader.load_state_dict(first.state_dict())
    wanted = loader_of(alone, "bc", first.state_dict()).steps(15)
    assert [sorted(step) for step in joined(loader.steps(15))] == [
        sorted(batch["y"].tolist()) for batch in wanted
    ]


class KilledError(Exception):
    pass


def job(world, folder, names, kind, stop, **options):
    """Train until step `stop`, with a save at each step. Return all jobs' samples."""
    loader = loader_of(world, names)
    state = {"loader": loader, "ys": []}
    batches = loader.steps(99)
    if kind == "epochs":
        batches = (batch for _ in loader.epochs(99) for batch in loader)
    with pytest.raises(KilledError), Run(world, folder, state=state, **options) as run:
        for batch in batches:
            if run.global_step == stop:
                raise KilledError
            state["ys"] += batch["y"].tolist()
            run.step()
            if run.global_step == stop:
                run.save()
    return state["ys"]


@pytest.mark.parametrize("kind", ["steps", "epochs"])
@pytest.mark.parametrize("first", [5, 9])  # within the first epoch, and at its end
def test_a_run_goes_on_and_records_the_change(alone, tmp_path, kind, first):
    for k, names in enumerate(["ab", "cba", "b", "ab", "ab"]):
        ys = job(alone, tmp_path / "run", names, kind, first + 4 * k)
    check_orders(alone, ys)
    lines = (tmp_path / "run/events.jsonl").read_text().splitlines()
    events = [each for each in map(json.loads, lines) if each["event"] == "sources"]
    assert [each["step"] for each in events] == [first, first + 4, first + 8]
    assert events[0]["added"] == ["c"] and events[0]["reordered"]
    assert events[1]["dropped"] == ["c", "a"] and events[2]["returned"] == ["a"]
    write_report(tmp_path / "run", tmp_path / "report.html")
    assert "c, a" in (tmp_path / "report.html").read_text().partition("Changes to a mixture")[2]
    branch = job(alone, tmp_path / "branch", "dc", kind, first + 22, start_from=tmp_path / "run")
    assert branch[: len(ys)] == ys and own(branch, "d")
    check_orders(alone, branch)


@pytest.mark.parametrize("name", ["2", "2 blocks", "3"])
def test_stored_states_go_on_as_they_would_have(alone, name):
    """Those of version 2 are from 8841763, two steps into the second epoch over "cab"."""
    stored = json.loads(STORED.read_text())[name]
    state, wanted = stored["state"], stored["next"]
    options = {"shuffle": state["shuffle"]}
    for names in "cab", "abc":
        assert flat(loader_of(alone, names, state, **options).steps(45)) == wanted
    for names in "cabd", "dbca":
        batches = [*loader_of(alone, names, state, **options).steps(35)]
        assert len(batches) == 20 and own(flat(batches), "d")
        for source in "abc":
            ys = own(flat(batches), source)
            assert ys == own(wanted, source)[: len(ys)]


def test_a_version_2_state_needs_all_its_sources_once(alone):
    state = json.loads(STORED.read_text())["2"]["state"]
    with pytest.raises(ArgumentError, match="weight 0 for any that is to go"):
        loader_of(alone, "cad", state)
