"""Tune a chat model with LoRA on conversations that may call tools.

    pip install transformers peft
    hpcload launch -n 2 -- python examples/train_chat.py chats.jsonl

Each line has "messages", and may have "tools", both as in OpenAI's API. Only the assistant's tokens
are scored. Stop it at any time and run it again, on any number of ranks: it goes on with the same
batches. The epoch with the lowest validation loss is exported.
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import numpy as np
import peft
import torch
import transformers

import hpcload

IGNORED = -100  # the label that the model's loss leaves out

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a file of JSON Lines, or a glob")
parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="a name or a folder")
parser.add_argument("--template", type=Path, help="a Jinja file, in place of the model's template")
parser.add_argument("--length", type=int, default=1024, help="tokens a row")
parser.add_argument("--batch", type=int, default=8, help="rows a step, over all ranks")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--merge", action="store_true", help="export a whole model beside the adapter")
parser.add_argument("--cuda", action="store_true", help="use one GPU a rank")
parser.add_argument("--run", type=Path, default="runs/chat", help="the folder for all results")


def for_template(message: dict) -> dict:
    """Return a message as templates take it: with text for content, and objects for arguments."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    for call in message.get("tool_calls") or []:
        if isinstance(call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return {**message, "content": content}


def require_names(functions: list[dict] | None, text: str) -> None:
    """Refuse a template that drops tools or calls, as those of models without tools do."""
    for each in functions or []:
        name = each.get("function", each)["name"]
        if name not in text:
            raise hpcload.DataError(f"The template leaves out the tool {name!r}. Give --template.")


def documents(tokenizer, messages: list[dict], tools: list[dict]) -> Iterator[tuple[str, list]]:
    """Yield a conversation's text, with the start and end of each of the assistant's replies.

    A reply is what its message adds to the prompt for it, so the template needs no markers. Where
    the template rewrites earlier turns, as by dropping their reasoning, a new document begins.
    """
    options = {"tools": tools or None, "tokenize": False}
    text = ""
    replies = []
    for k, message in enumerate(messages):
        if message["role"] != "assistant" or k == 0:  # an opening greeting answers no prompt
            continue
        prompt = tokenizer.apply_chat_template(messages[:k], add_generation_prompt=True, **options)
        if not prompt.startswith(text):
            yield text, replies
            replies = []
        text = tokenizer.apply_chat_template(messages[: k + 1], **options).rstrip()
        if not text.startswith(prompt):
            raise hpcload.DataError(
                f"The template's reply does not follow its prompt, which ends in {prompt[-40:]!r}. "
                "Give a --template in which it does."
            )
        require_names(tools, prompt)
        require_names(message.get("tool_calls"), text[len(prompt) :])
        replies.append((len(prompt), len(text)))
    if replies:
        yield text, replies


def tokenise(tokenizer, rows: dict[str, hpcload.Ragged]) -> dict[str, list]:
    """Return the documents of some conversations. Their JSON comes as bytes."""
    made = {"tokens": [], "labels": [], "conversation": []}
    for k, row in enumerate(rows["messages"]):
        messages = [for_template(message) for message in json.loads(row.tobytes())]
        tools = json.loads(rows["tools"][k].tobytes() or "[]") if "tools" in rows else []
        for text, replies in documents(tokenizer, messages, tools):
            encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            tokens = np.array(encoded["input_ids"], np.int32)
            starts, ends = np.array(encoded["offset_mapping"]).T
            is_target = np.any([(ends > start) & (starts < end) for start, end in replies], axis=0)
            made["tokens"].append(tokens)
            made["labels"].append(np.where(is_target, tokens, IGNORED))
            made["conversation"].append(crc32(row.tobytes()))
    return made


def open_chats(world: hpcload.World, path: str) -> hpcload.Store:
    """Return the messages, and the tools if any row has them."""
    messages = {"messages": (path, "messages")}
    tools = {"tools": hpcload.Field(path, "tools", dtype=str, missing="")}  # any value will do
    try:
        return hpcload.Store.open(world, messages | tools)
    except hpcload.DataError as error:
        chats = hpcload.Store.open(world, messages)  # a fault of the files is raised again here
        if world.rank == 0:
            print(f"Going on without tools: {error}")
        return chats


def prepare(world: hpcload.World, tokenizer, args: argparse.Namespace) -> list[hpcload.Store]:
    """Return packed rows for training and for validation. Only a run's first job tokenises."""
    chats = open_chats(world, args.data)
    every = chats.map(lambda rows: tokenise(tokenizer, rows), to=args.run / "tokens")
    # Packing would split a longer document, and so part a reply from its prompt.
    fitting = every.subset(every.lengths("tokens") <= args.length)
    if world.rank == 0:
        print(f"{len(fitting):,} of {len(every):,} documents fit --length {args.length}")
    parts = fitting.split([0.9, 0.1], groups="conversation")
    return [x.packed(["tokens", "labels"], args.length, pad={"labels": IGNORED}) for x in parts]


def require_documents_apart(model) -> None:
    """Refuse a model that looks past a restart of the positions, as a recurrent one does."""
    tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 3, 4]], device=model.device)
    positions = torch.tensor([[0, 1, 0, 1], [0, 1, 0, 1]], device=model.device)
    with torch.no_grad():
        first, second = model(tokens, position_ids=positions, use_cache=False).logits
    change = (first - second).abs()
    if change[2:].max() > 1e-4 * change[:2].max():
        name = type(model).__name__
        raise ValueError(f"In {name}, packed documents see each other. Give another --model.")


def loss_of(model, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, int]:
    """Return the mean loss of the assistant's tokens, and their number."""
    # A document begins with a prompt, so none has a target in the next. With no mask and no cache,
    # the model keeps attention within documents by their positions.
    labels = batch["labels"].long()
    positions = batch["positions"].long()
    output = model(batch["tokens"].long(), position_ids=positions, labels=labels, use_cache=False)
    return output.loss, int((labels != IGNORED).sum())


def train(world: hpcload.World, model, stores: list[hpcload.Store], args: argparse.Namespace):
    options = {"global_batch_size": args.batch, "micro_batch_size": 1, "device": model.device}
    loader = hpcload.Loader(world, stores[0], **options)
    validation = hpcload.Loader(world, stores[1], shuffle=False, **options)
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
    steps = args.epochs * len(loader)
    cosine = hpcload.CosineSchedule(1.0, warmup_steps=steps // 20, total_steps=steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: cosine(step))

    state = {"model": model, "opt": opt, "scheduler": scheduler, "loader": loader}
    with hpcload.Run(world, args.run, state=state, total_steps=steps) as run:
        held_out = run.preemptible(validation)
        for epoch in loader.epochs(args.epochs):
            model.train()
            for batch in loader:
                opt.zero_grad()
                for part in loader.micro_batches(batch):
                    loss, targets = loss_of(model, part)
                    opt.backward(loss, weight=targets)  # the mean over all ranks' targets
                    run.log({"loss": loss}, weight=targets)
                opt.step()
                scheduler.step()
                run.step()

            model.eval()
            metrics = hpcload.Metrics(world)
            for batch in held_out:
                for part in validation.micro_batches(batch):
                    with torch.no_grad():
                        metrics.add("loss", *loss_of(model, part))
            score = metrics.reduce()["loss"].mean
            run.log({"validation_loss": score})
            run.save(loss=score)
            if world.rank == 0:
                print(f"epoch {epoch}: validation loss {score:.4f}", flush=True)


def export(model, tokenizer, args: argparse.Namespace) -> None:
    """Write the best checkpoint as folders that `AutoModelForCausalLM.from_pretrained` loads."""
    model.load_state_dict(hpcload.load_checkpoint(args.run, best=True)["model"])
    model.save_pretrained(args.run / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(args.run / "adapter")
    if args.merge:
        model.merge_and_unload().save_pretrained(args.run / "model")
        tokenizer.save_pretrained(args.run / "model")


def main(world: hpcload.World, args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if args.template:
        tokenizer.chat_template = args.template.read_text()
    stores = prepare(world, tokenizer, args)

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.cuda:
        torch.cuda.set_device(world.local_rank % max(torch.cuda.device_count(), 1))
        base.cuda()
    require_documents_apart(base)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, lora)
    train(world, model, stores, args)
    if world.rank == 0:
        export(model, tokenizer, args)


if __name__ == "__main__":
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with hpcload.init() as world:
        share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // world.local_size)
        torch.set_num_threads(max(share, 1))
        main(world, arguments)
