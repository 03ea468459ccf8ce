"""A small GPT-2's steps on unpacked log-normal documents, 8 a rank, with AdamW and clipping."""

import numpy as np
import torch
import torch.distributed as dist
import transformers

import hpcload
from benchmarks.measure import OURS, Action, Figure, race, speed_up

BATCH, STEPS, CONTEXT, VOCABULARY, BUDGET = 8, 6, 512, 4096, 384


def build() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """Return the model, of 4.3M parameters, and its optimizer."""
    torch.manual_seed(0)
    sizes = {"n_positions": CONTEXT, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss(model: torch.nn.Module, documents: hpcload.Ragged) -> torch.Tensor:
    """Padding on the right needs no mask, so both contenders get the fastest attention."""
    return model(documents.padded(0), labels=documents.padded(-100), use_cache=False).loss


def ours() -> Action:
    """Micro-batches of like lengths, assigned by cost."""
    model, adamw = build()
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
    loader = hpcload.Loader(
        world, store, batch_size=BATCH, cost="tokens", micro_batch_cost=BUDGET, device="cpu"
    )
    first = loader.state_dict()

    def run() -> None:
        loader.load_state_dict(first)
        for batch in loader:
            opt.zero_grad()
            for part in loader.micro_batches(batch):
                tokens = part["tokens"]
                opt.backward(loss(model, tokens), weight=len(tokens.values) - len(tokens))
            opt.step()

    return run


def ddp() -> Action:
    """The same global batches, made beforehand. Each rank pads its block to its longest."""
    model, adamw = build()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    batches = [
        each["tokens"] for each in hpcload.Loader(world, store, batch_size=BATCH, device="cpu")
    ]
    padded = world.allreduce(np.array(sum(each.padded().numel() for each in batches)))
    Figure("Padding in DDP's batches", 100 * (1 - lengths.sum() / padded), "%").tell()

    def run() -> None:
        for tokens in batches:
            adamw.zero_grad()
            loss(wrapped, tokens).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            adamw.step()

    return run


torch.set_num_threads(1)
with hpcload.init() as world:
    hpcload.torch.init_process_group(world)
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(4.3, 0.8, STEPS * BATCH * world.size).astype(np.int64).clip(2, CONTEXT)
    documents = [{"tokens": rng.integers(1, VOCABULARY, length)} for length in lengths]
    store = hpcload.Store.from_dataset(world, documents)
    times = race({OURS: ours(), "DDP, padded": ddp()}, 3)
    speed_up(f"GPT-2 on unpacked documents, {STEPS} steps", times, "DDP")
    dist.destroy_process_group()
