import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

PROGRAM = """
    def slow(sample, rng):
        time.sleep({transform})
        return sample
    world = hpcload.init()
    loader = hpcload.Loader(world, range(120), global_batch_size=6, transform=slow, workers=1)
    with hpcload.Run(world, "run", state={{"loader": loader}}, trace=True) as run:
        for batch in loader:
            time.sleep({compute})
            run.log({{"loss": 1 / (1 + run.global_step)}})
            run.step()
"""


def write_log(path, records):
    """As a job leaves it that is killed within a line."""
    lines = [json.dumps({"version": 1, "step": 9, "time": 0, **each}) for each in records]
    path.write_text("\n".join([*lines, '{"version": 1, "st']))


def test_a_slow_rank_is_named(start, command, tmp_path):
    start(PROGRAM.format(transform=0, compute="0.06 if world.rank == 2 else 0.02"), 3).wait().ok()
    verdict = command("report", "run").stdout.splitlines()[0]
    assert re.fullmatch(r"Rank 2 on \S+ is \d+% slower than the rest, in computing.", verdict)
    assert verdict in (tmp_path / "run/report.html").read_text()
    events = json.loads((tmp_path / "run/trace.json").read_text())
    assert {(e["pid"], e.get("cat")) for e in events} >= {(0, "waiting"), (2, "computing")}


def test_a_slow_transform_blames_data_loading(start, command):
    start(PROGRAM.format(transform=0.02, compute=0.005)).wait().ok()
    verdicts = command("report", "run").stdout
    assert verdicts.startswith("Data loading is the bottleneck") and "computing" not in verdicts


@pytest.mark.parametrize(
    ("data", "computing", "order"),
    [([8, 11], [1, 1], ["Data", "Rank"]), ([3, 3], [1, 7], ["Rank", "Data"])],
)
def test_the_costlier_finding_comes_first(command, tmp_path, data, computing, order):
    busy = np.add(data, computing)
    seconds = {"data": data, "computing": computing, "waiting": (busy.max() - busy).tolist()}
    seconds |= {"exchange": [0, 0], "saving": [0, 0]}
    timing = {"event": "timing", "seconds": 12, "steps": 9, "samples": 90, "ranks": seconds}
    write_log(tmp_path / "events.jsonl", [{"event": "start", "hosts": [["a", 2]]}, timing])
    (tmp_path / "metrics.jsonl").touch()
    assert [line.split()[0] for line in command("report", ".").stdout.splitlines()[:2]] == order


def test_a_crashed_run_of_1000_ranks_with_markup_in_its_names(command, tmp_path):
    name = "<script>$x^$ & é</script>"
    seconds = {kind: [1.0] * 1000 for kind in ("data", "exchange", "waiting", "saving")}
    seconds["computing"] = [14.4 if rank == 777 else 10.0 for rank in range(1000)]
    events = [
        {"event": "start", "hosts": [[f"{name}{k}", 8] for k in range(125)]},
        {"event": "timing", "seconds": 14.0, "steps": 9, "samples": 90, "ranks": seconds},
        {"event": "change", "number": 1, "name": name, "value": name, "source": "rank 0"},
    ]
    write_log(tmp_path / "events.jsonl", events)
    write_log(tmp_path / "metrics.jsonl", [{"metrics": {name: 1.0, "odd": "nan"}}])
    done = command("report", ".", "-o", "page.html")
    assert f"Rank 777 on {name}97 is 40% slower" in done.stdout, done.stderr
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page := (tmp_path / "page.html").read_text())
    assert not {"script", "link", "img"} & set(tags) and texts.count(name) == 3
    assert tags.count("tr") < 20 and len(page) < 1_000_000
    assert "running, or killed" in page


def test_the_nul_bytes_of_a_crash_are_passed_over(command, tmp_path):
    starts = [{"event": "start", "hosts": [["a", ranks]]} for ranks in (11, 22, 33)]
    write_log(log := tmp_path / "events.jsonl", [*starts, {"event": "end", "reason": "finished"}])
    first, second, *rest = log.read_text().splitlines(keepends=True)
    log.write_text("".join([first, "\0" * 99 + "\n", second[:9] + "\0" * 99, *rest]))
    (tmp_path / "metrics.jsonl").write_text("\0\0\0 9}}\n")
    done = command("report", ".")
    assert done.returncode == 0 and "Line 2 of events.jsonl has NUL bytes" in done.stderr
    assert re.findall(r"<td>(\d\d)</td>", (tmp_path / "report.html").read_text()) == ["11", "33"]
    assert "has ended" in command("set", ".", "lr=1").stderr
