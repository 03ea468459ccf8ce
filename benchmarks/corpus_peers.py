"""Hugging Face datasets and litdata, tokenising shards to disk. Run by `corpus`, without MPI.

python -m benchmarks.corpus_peers NAME TOKENIZER SHARDS OUTPUT
"""

import functools
import importlib.util
import io
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from tokenizers import Tokenizer

BATCH = 1024
PROCESSES = 2


@functools.cache
def _tokenizer(path: str) -> Tokenizer:
    return Tokenizer.from_file(path)


def token_lists(tokenizer: str, texts: list[str]) -> list[list[int]]:
    """The tokenizer's own work, by its fastest call."""
    return [each.ids for each in _tokenizer(tokenizer).encode_batch_fast(texts)]


def token_arrays(tokenizer: str, texts: list[str]) -> list[np.ndarray]:
    """What every contender writes."""
    return [np.array(ids, np.uint16) for ids in token_lists(tokenizer, texts)]


def text_batches(shard: Path) -> Iterator[list[str]]:
    """Yield the documents of a shard."""
    with io.BufferedReader(zstandard.open(shard, "rb")) as lines:
        while batch := list(itertools.islice(lines, BATCH)):
            yield [json.loads(line)["text"] for line in batch]


def datasets(tokenizer: str, shards: list[Path], output: Path) -> dict[str, float]:
    """It must first convert the shards to Arrow. The second figure leaves that out."""
    from datasets import Dataset, Features, Sequence, Value, disable_progress_bars

    def tokenise(texts: list[str]) -> dict[str, Any]:
        return {"tokens": token_arrays(tokenizer, texts)}

    disable_progress_bars()
    began = time.perf_counter()
    texts = Dataset.from_json(list(map(str, shards)), cache_dir=str(output), num_proc=PROCESSES)
    converted = time.perf_counter()
    texts.map(
        tokenise,
        input_columns="text",
        batched=True,
        batch_size=BATCH,
        remove_columns=texts.column_names,
        features=Features({"tokens": Sequence(Value("uint16"))}),
        num_proc=PROCESSES,
    )
    ended = time.perf_counter()
    return {"datasets": ended - began, "its map alone": ended - converted}


def _documents(tokenizer: str, shard: str) -> Iterator[np.ndarray]:
    for texts in text_batches(Path(shard)):
        yield from token_arrays(tokenizer, texts)


def litdata(tokenizer: str, shards: list[Path], output: Path) -> dict[str, float]:
    """Its workers are forked, which spares each the import of PyTorch."""
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(output / "chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(output / "data")
    from litdata import TokensLoader, optimize

    began = time.perf_counter()
    optimize(
        functools.partial(_documents, tokenizer),
        list(map(str, shards)),
        output_dir=str(output / "tokens"),
        chunk_bytes="64MB",
        item_loader=TokensLoader(),
        num_workers=PROCESSES,
        start_method="fork",
    )
    return {"litdata": time.perf_counter() - began}


def main(peer: str, tokenizer: str, shards: str, output: str) -> None:
    """Print a peer's seconds on the last line. They are none if it is not installed."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    seconds = {}
    if importlib.util.find_spec(peer) is not None:
        _tokenizer(tokenizer)
        run = {"datasets": datasets, "litdata": litdata}[peer]
        seconds = run(tokenizer, sorted(Path(shards).iterdir()), Path(output))
    print(f"\n{json.dumps(seconds)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
