"""Tokenising .jsonl.zst to disk with `map(to=)` on 2 ranks: its speed, and its memory.

MEGABYTES sets the size of the text. TOKENIZER may name a tokenizer.json in place of GPT-2's.
litdata is raced if it imports, also from the folders that PEERS lists.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import hpcload
from benchmarks.corpus_peers import text_batches, token_arrays, token_lists
from benchmarks.measure import OURS, Figure, speed_up
from hpcload.store.formats import streams

MEGABYTES = float(os.environ.get("MEGABYTES", "64"))
SHARDS = 8
ALONE = "the tokenizer"


def write_shard(path: Path, words: np.ndarray, nbytes: float) -> None:
    """Words follow Zipf's law, and the median document has 400 of them."""
    rng = np.random.default_rng(int(path.name.partition(".")[0]))
    with zstandard.open(path, "wb") as file:
        while nbytes > 0:
            drawn = len(words) ** rng.random(int(rng.lognormal(6, 1)) + 1)
            text = " ".join(words[drawn.astype(int) - 1])
            file.write(json.dumps({"text": text}).encode() + b"\n")
            nbytes -= len(text)


def write_corpus(world: hpcload.World, folder: Path, tokenizer: str, megabytes: float) -> None:
    """Each rank writes some shards. Less text has fewer, so that its batches are as full."""
    count = max(round(SHARDS * megabytes / MEGABYTES), world.size)
    vocabulary = Tokenizer.from_file(tokenizer).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    bare = [token.removeprefix("Ġ") for token in tokens]
    words = np.array([word for word in bare if word.isascii() and word.isalpha()], object)
    folder.mkdir(exist_ok=True)
    for number in range(world.rank, count, world.size):
        write_shard(folder / f"{number}.jsonl.zst", words, megabytes * 1e6 / count)
    world.barrier()


def ours(world: hpcload.World, tokenizer: str, shards: Path, output: Path) -> float:
    """Return the seconds from opening the shards to having the store."""

    def tokenise(rows: dict[str, Any]) -> dict[str, Any]:
        return {"tokens": token_arrays(tokenizer, [row.tobytes().decode() for row in rows["text"]])}

    world.barrier()
    began = time.perf_counter()
    with hpcload.Store.open(world, {"text": shards / "*.jsonl.zst"}) as source:
        source.map(tokenise, to=output).close()
    seconds = max(world.comm.allgather(time.perf_counter() - began))
    if world.rank == 0:
        shutil.rmtree(output)
    return seconds


def alone(world: hpcload.World, tokenizer: str, shards: Path) -> float:
    """Return the seconds that the ranks spend in the tokenizer, on text that is in memory."""
    world.barrier()
    seconds = 0.0
    for shard in sorted(shards.iterdir())[world.rank :: world.size]:
        for texts in text_batches(shard):
            began = time.perf_counter()
            token_lists(tokenizer, texts)
            seconds += time.perf_counter() - began
    return float(np.mean(world.comm.allgather(seconds)))


def peer(name: str, tokenizer: str, shards: Path, output: Path) -> dict[str, float]:
    """Run a peer on all cores."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), os.environ.get("PEERS")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    line = [sys.executable, "-m", "benchmarks.corpus_peers", name, tokenizer, shards, output]
    printed = subprocess.check_output(line, env=env, text=True)
    shutil.rmtree(output, ignore_errors=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    """A tenth of the text comes first, since a peak of memory never falls."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # every contender has a process a core
    streams.SMALL_BYTES = 0  # so that a small trial goes the way of a corpus
    world = hpcload.init()
    scratch = Path(os.environ["SCRATCH"])
    tokenizer = os.environ.get("TOKENIZER")
    if tokenizer is None:
        tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    for megabytes in MEGABYTES / 10, MEGABYTES:
        shards = scratch / f"text-{megabytes:g}"
        write_corpus(world, shards, tokenizer, megabytes)
        seconds = {OURS: ours(world, tokenizer, shards, scratch / "ours")}
        peak = max(world.comm.allgather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        Figure(f"Memory of a rank, tokenising {megabytes:g} MB", peak / 1024, "MiB").tell()
    seconds[ALONE] = alone(world, tokenizer, shards)
    work = f"Tokenise {MEGABYTES:g} MB of .jsonl.zst to disk"
    speed_up(work, seconds, ALONE)
    for name in "datasets", "litdata":
        theirs = peer(name, tokenizer, shards, scratch / name) if world.rank == 0 else {}
        if theirs:
            speed_up(work, {OURS: seconds[OURS], **theirs}, name)
        world.barrier()


main()
