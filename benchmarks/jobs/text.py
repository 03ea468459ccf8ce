"""Tokenise JSON Lines, cut the tokens into rows, and train a small GPT-2 on them for an epoch."""

import json
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.jobs import harness

BATCH = 4
LENGTH = 256
END = 0  # the token after each document
TOKENIZER = Tokenizer.from_file(str(harness.FOLDER / "tokenizer.json"))


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return a model of 5.3M parameters."""
    config = GPT2Config(
        vocab_size=TOKENIZER.get_vocab_size(),
        n_positions=LENGTH,
        n_embd=256,
        n_layer=4,
        n_head=4,
        bos_token_id=END,
        eos_token_id=END,
    )
    model = GPT2LMHeadModel(config)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_of(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens.long(), labels=tokens.long(), use_cache=False).loss


def encoded(texts: list[str]) -> list[np.ndarray]:
    return [np.array(each.ids, np.int32) for each in TOKENIZER.encode_batch_fast(texts)]


def tokenise(rows: dict[str, Any]) -> dict[str, Any]:
    return {"tokens": encoded([row.tobytes().decode() for row in rows["text"]])}


def ours() -> None:
    import hpcload.torch

    imported = time.time()
    with hpcload.init() as world:
        documents = hpcload.Store.open(world, harness.FOLDER / "text.jsonl").map(tokenise)
        rows = documents.packed("tokens", LENGTH, method="concat", separator=END)
        loader = hpcload.Loader(world, rows, batch_size=BATCH, drop_last=True, device="cpu")
        model, adamw = build()
        opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
        harness.train(loader, lambda b: loss_of(model, b["tokens"]), opt, opt.step, imported)


def ddp() -> None:
    """Each rank tokenises half of the documents, and then all hold all rows, with no padding."""
    imported = time.time()
    model, adamw = build()
    wrapped = harness.start_ddp(model)
    lines = (harness.FOLDER / "text.jsonl").read_text().splitlines()[harness.RANK :: harness.SIZE]
    documents = encoded([json.loads(line)["text"] for line in lines])
    halves = [None] * harness.SIZE
    dist.all_gather_object(halves, np.concatenate([np.append(each, END) for each in documents]))
    tokens = torch.from_numpy(np.concatenate(halves))
    whole_steps = len(tokens) // (LENGTH * BATCH * harness.SIZE)
    rows = tokens[: whole_steps * LENGTH * BATCH * harness.SIZE].view(-1, LENGTH)
    batches = harness.data_loader(rows, BATCH, epochs=1)
    harness.train_ddp(batches, lambda batch: loss_of(wrapped, batch), adamw, imported)


if harness.CONTENDER.startswith("hpcload"):
    ours()
else:
    ddp()
