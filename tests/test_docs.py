import ast
import contextlib
import json
import re

import h5py
import netCDF4
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.cluster.launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def code_of(page):
    """Return a page's Python samples as one program, with the page's diffs applied."""
    code = "\n".join(blocks(page, "python"))
    for diff in blocks(page, "diff"):
        lines = diff.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert code.count(old) == 1, f"{page.name} has a diff that does not apply:\n{diff}"
        code = code.replace(old, new)
    return code


def pictures(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    kinds = {"pets/cat": "jpg", "pets/dog": "jpg", "seg/images": "jpg", "seg/masks": "png"}
    for name, extension in kinds.items():
        (folder / name).mkdir(parents=True)
        picture = Image.fromarray(pixels[..., 0] // 64 if "masks" in name else pixels)
        for k in range(10):
            picture.save(folder / name / f"{k}.{extension}")


def arrays(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "images.npy", rng.integers(0, 256, (1001, 28, 28), np.uint8))
    with h5py.File(folder / "meta.h5", "w") as file:
        file["labels"] = rng.integers(0, 10, 1001)
    with h5py.File(folder / "graphs.h5", "w") as file:
        file["nodes"], file["node_ptr"] = np.ones((60, 3)), np.arange(0, 61, 3)
        file["edges"], file["edge_ptr"] = rng.integers(0, 3, (40, 2)), np.arange(0, 41, 2)
    (folder / "era").mkdir()
    for year in 2001, 2002:
        with netCDF4.Dataset(folder / f"era/{year}.nc", "w") as file:
            shape = {"time": 40, "lat": 8, "lon": 16}
            for name, length in shape.items():
                file.createDimension(name, length)
            for name in "uv":
                file.createVariable(name, "f8", list(shape))[:] = rng.normal(size=(40, 8, 16))
            file.createVariable("time", "i4", "time")[:] = 6 * np.arange(40)
            file["time"].units = f"hours since {year}-01-01"


def texts(folder):
    (folder / "plants.csv").write_text("length,width,species\n5.1,3.5,setosa\n7,3.2,versicolor\n")
    np.arange(10_000, dtype=np.uint16).tofile(folder / "train-0.bin")
    (folder / "tokens").mkdir(), (folder / "corpus").mkdir()
    for part, name in enumerate(["web", "code"]):
        table = pyarrow.table({"tokens": [list(range(length)) for length in range(20)]})
        pyarrow.parquet.write_table(table, folder / f"tokens/part-{part}.parquet")
        lines = [json.dumps({"text": "to be " * (k % 30 + 1)}) for k in range(100)]
        (folder / f"corpus/{name}-0.jsonl").write_text("\n".join(lines))
    for name in "web", "code", "books":
        with pyarrow.output_stream(folder / f"corpus/{name}-0.jsonl.zst") as shard:
            shard.write("\n".join(lines).encode())
    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0, "to": 1, "be": 2}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def logged(run, name):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line)["metrics"] for line in lines]
    return [metrics[name] for metrics in steps if name in metrics]


# Importing PyTorch takes longer than its pages do, so those share one job.
WITH_TORCH = [page for page in PAGES if "import torch" in code_of(page)]
JOBS = [WITH_TORCH, *([page] for page in PAGES if code_of(page) and page not in WITH_TORCH)]


@pytest.mark.parametrize("pages", JOBS, ids=lambda pages: "+".join(page.name for page in pages))
def test_the_samples_of_a_page_run_as_one_program(start, tmp_path, pages):
    for make in pictures, arrays, texts:
        make(tmp_path)
    for page in pages:
        (tmp_path / f"{page.stem}-page.py").write_text(code_of(page))
        for command in re.findall(r'^python -c "(.*?)"', page.read_text(), re.S | re.M):
            with contextlib.chdir(tmp_path):
                exec(command, {})
    program = """
        import runpy
        for name in sys.argv[1:]:
            runpy.run_path(f"{name}-page.py", run_name="__main__")
    """
    start(program, arguments=[page.stem for page in pages], env=LOOPBACK).wait(180).ok()
    if ROOT / "README.md" in pages:
        assert np.mean(logged(tmp_path / "runs/fit", "loss")[-15:]) < 0.5
        assert logged(tmp_path / "runs/digits", "val_loss")[-1] < 0.5  # the tutorial's


def test_the_large_example_resumes_sharded_state_in_each_mode(start):
    program = f"""
        import runpy
        sys.path.append({str(ROOT / "examples")!r})
        for epochs, mode in ("1", "shard"), ("2", "fsdp"), ("3", "device"):
            sys.argv[1:] = "--data", "digits", "--width", "256", "--epochs", epochs, "--mode", mode
            runpy.run_module("train_large", run_name="__main__")
    """
    out = start(program, env=LOOPBACK).wait(180).ok().out
    scores, steps = zip(*re.findall(r"test accuracy ([\d.]+) after (\d+)", out), strict=True)
    assert steps == ("12", "24", "36") and float(scores[-1]) > 0.8


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            heads = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in heads]


def strings_of_the_source():
    """Yield every string but docstrings. The parser joins those that are split over lines."""
    for path in (ROOT / "hpcload").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_string and node not in docstrings:
                yield node.value


def test_each_message_on_the_page_of_errors_is_in_the_source():
    page = (ROOT / "docs/errors.md").read_text()
    tables = re.findall(r"^\| Message \|.*?\n\n", page, re.S | re.M)
    cells = re.findall(r"^\| (`.*?) \|", "".join(tables), re.M)
    fragments = re.findall(r"`(.*?)`", " ".join(cells))
    source = "\n".join(strings_of_the_source())
    assert len(fragments) > 30
    assert [fragment for fragment in fragments if fragment not in source] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
