import re

import h5py
import netCDF4
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.cluster.launch import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def files_of_users(folder):
    for name in "cat", "dog":
        (folder / "pets" / name).mkdir(parents=True)
        (folder / "pets" / name / "1.png").write_bytes(b"\x89PNG")
    for year in 2001, 2002:
        with netCDF4.Dataset(folder / f"sst-{year}.nc", "w") as file:
            file.createDimension("lat", 2), file.createDimension("time", 3)
            file.createVariable("sst", "f8", ("lat", "time"))[:] = 280
            file.createVariable("time", "i4", "time")[:] = range(3)
            file["time"].units = f"days since {year}-01-01"
    (folder / "plants.csv").write_text("length,width,species\n5.1,3.5,setosa\n7,3.2,versicolor\n")
    np.arange(100, dtype=np.uint16).tofile(folder / "train-0.bin")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_the_samples_of_a_page_run_as_one_program(start, tmp_path, page):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "images.npy", rng.integers(0, 256, (1001, 28, 28), np.uint8))
    with h5py.File(tmp_path / "meta.h5", "w") as file:
        file["labels"] = rng.integers(0, 10, 1001)
    (tmp_path / "tokens").mkdir()
    for part in range(2):
        table = pyarrow.table({"tokens": [list(range(length)) for length in range(20)]})
        pyarrow.parquet.write_table(table, tmp_path / f"tokens/part-{part}.parquet")
    files_of_users(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page))
    result = start(tmp_path / "page.py", env={"GLOO_SOCKET_IFNAME": "lo"}).wait().ok()
    assert page.name != "README.md" or "[1. 2. 3.]" in result.out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            heads = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in heads]
