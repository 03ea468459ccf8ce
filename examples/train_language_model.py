"""Tune a Hugging Face GPT-2 on a mixture of Python's own sources and the system's licence texts.

    pip install transformers
    mpiexec -n 2 python examples/train_language_model.py --model distilbert/distilgpt2

Stop it at any time and run it again, on any number of ranks: it goes on with the same batches, and
with --reproducible it ends on the same bits, under the conditions in docs/reproducibility.md.
Raise --steps to train it further.
"""

import argparse
import glob
import math
import os
import sysconfig
from pathlib import Path

import numpy as np
import torch
import transformers

import hpcload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--code", default=f"{sysconfig.get_path('stdlib')}/[a-f]*.py", help="a glob")
parser.add_argument("--prose", default="/usr/share/common-licenses/*", help="a glob")
parser.add_argument("--length", type=int, default=256, help="tokens a row")
parser.add_argument("--batch", type=int, default=8, help="rows a step, over all ranks")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--reproducible", action="store_true")
parser.add_argument("--run", default="runs/language-model", help="the folder for all results")
args = parser.parse_args()


def corpus(pattern: str) -> list[hpcload.Store]:
    """Return the files' tokens, packed: most for training, and some held out."""
    paths = sorted({Path(path).resolve() for path in glob.glob(pattern) if os.path.isfile(path)})
    if len(paths) < 6:
        parser.error(f"{pattern} matches {len(paths)} files, and a split needs 6.")
    texts = hpcload.Store.from_dataset(world, [{"text": path.read_bytes()} for path in paths])
    parts = texts.map(tokenise).split([0.9, 0.1])
    return [part.packed("tokens", args.length, separator=tokenizer.eos_token_id) for part in parts]


def tokenise(rows: dict[str, hpcload.Ragged]) -> dict[str, list[np.ndarray]]:
    """Text is held as the bytes of its UTF-8."""
    texts = [row.tobytes().decode() for row in rows["text"]]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return {"tokens": [np.array(ids, np.int32) for ids in encoded]}


def token_losses(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Return the loss of each token that follows another of its document."""
    tokens, segments = batch["tokens"].long(), batch["segments"]
    visible = (segments[:, :, None] == segments[:, None, :]).tril()[:, None]
    # Eager attention adds the mask to its scores, so booleans would hide nothing.
    hidden = torch.finfo(model.dtype).min
    mask = torch.zeros_like(visible, dtype=model.dtype).masked_fill(~visible, hidden)
    logits = model(tokens, attention_mask=mask, position_ids=batch["positions"]).logits
    follows = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    targets = tokens[:, 1:][follows]
    return torch.nn.functional.cross_entropy(logits[:, :-1][follows], targets, reduction="none")


def perplexities() -> str:
    """Evaluate on each corpus's held-out documents."""
    model.eval()
    metrics = hpcload.Metrics(world)
    for name, store in held_out.items():
        loader = hpcload.Loader(world, store, shuffle=False, **options)
        for batch in loader:
            for part in loader.micro_batches(batch):
                with torch.no_grad():
                    metrics.add(name, token_losses(part))
    model.train()
    return ", ".join(f"{name} {math.exp(s.mean):.2f}" for name, s in metrics.reduce().items())


transformers.logging.disable_progress_bar()
with hpcload.init() as world:
    share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // world.local_size)
    torch.set_num_threads(1 if args.reproducible else max(share, 1))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.train()

    sources, held_out = {}, {}
    for name, pattern in ("code", args.code), ("prose", args.prose):
        sources[name], held_out[name] = corpus(pattern)
    mixture = hpcload.mix(sources, {"code": 0.7, "prose": 0.3})
    options = {"global_batch_size": args.batch, "micro_batch_size": 2, "device": "cpu"}
    loader = hpcload.Loader(world, mixture, **options)

    adamw = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    opt = hpcload.torch.DistributedOptimizer(
        world, model, adamw, max_norm=1.0, reproducible=args.reproducible
    )
    state = {"model": model, "opt": opt, "loader": loader}
    with hpcload.Run(
        world, args.run, state=state, save_every=args.save_every, total_steps=args.steps
    ) as run:
        first_step, before = run.global_step, perplexities()
        if world.rank == 0:
            print(f"perplexity at step {first_step}: {before}", flush=True)
        for batch in loader.steps(args.steps):
            opt.zero_grad()
            for part in loader.micro_batches(batch):
                if tokens := len(losses := token_losses(part)):
                    opt.backward(loss := losses.mean(), weight=tokens)
                    run.log({"loss": loss}, weight=tokens)
            opt.step()
            run.step()

    after, passes = perplexities(), loader.stats().passes
    if world.rank == 0:
        print(f"perplexity at step {run.global_step}: {after}")
        print("passes:", ", ".join(f"{name} {count:.2f}" for name, count in passes.items()))
        model.save_pretrained(Path(args.run, "model"))
        tokenizer.save_pretrained(Path(args.run, "model"))
