"""examples/train_chat.py on a tiny model. Its `main` is called here, to spare the imports."""

import json
import os
import runpy
import types
from unittest import mock

import numpy as np
import pytest
import torch

import hpcload
from tests.cluster.launch import ROOT

pytestmark = [pytest.mark.mpi, pytest.mark.slow]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
# No generation markers. It fails on a null content, and would quote arguments that came as text.
TEMPLATE = (
    "{% for tool in tools or [] %}<s>tool {{ tool.function.name }}<e>\n{% endfor %}"
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<e>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def example():
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/train_chat.py")))


@pytest.fixture
def tokenizer(example):
    import tokenizers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: k for k, token in enumerate([*letters, "<s>", "<e>"])}
    special = {"bos_token": "<s>", "eos_token": "<e>", "unk_token": "<e>"}
    made = example.transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **special)
    made.chat_template = TEMPLATE
    return made


def chat(k):
    """Return a row, and its text as written out here: prompts and replies in turn."""
    question = {"role": "user", "content": f"{k}+1 é?"}
    answer = {"role": "assistant", "content": "é" * (k % 7) + str(k + 1)}
    prompt = f"<s>user\n{k}+1 é?<e>\n<s>assistant\n"
    reply = answer["content"] + "<e>"
    if k % 3 == 0:
        question["content"] = [{"type": "text", "text": question["content"]}]
    if k % 4:
        return {"messages": [question, answer], "score": 0.5}, [prompt, reply]
    arguments = {"a": k} if k % 8 else json.dumps({"a": k})
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    messages = [question, calling, {"role": "tool", "content": "ok"}, answer]
    pieces = ["<s>tool add<e>\n" + prompt, f'add{{"a": {k}}}<e>']
    pieces += ["\n<s>tool\nok<e>\n<s>assistant\n", reply]
    return {"messages": messages, "tools": TOOLS}, pieces


def expected(tokenizer, pieces):
    tokens = []
    labels = []
    for k, piece in enumerate(pieces):
        ids = tokenizer.encode(piece)
        tokens += ids
        labels += ids if k % 2 else [-100] * len(ids)
    return tuple(tokens), tuple(labels)


def unpacked(store):
    rows = store[:]
    return [
        (tuple(tokens[segments == k].tolist()), tuple(labels[segments == k].tolist()))
        for tokens, labels, segments in zip(
            rows["tokens"], rows["labels"], rows["segments"], strict=True
        )
        for k in range(1, segments.max() + 1)
    ]


def plain_loss(model, documents):
    """Return the mean over all targets, with each document run by itself."""
    losses = []
    for tokens, labels in documents:
        logits = model(torch.tensor([tokens])).logits[0, :-1]
        targets = torch.tensor(labels[1:])
        each = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.append(each[targets != -100])
    return torch.cat(losses).mean().item()


def logged(run, name):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["metrics"][name] for line in lines if name in line["metrics"]]


def write_chats(world, path, rows):
    if world.rank == 0:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    world.barrier()


def test_stopped_and_resumed_it_gives_one_process_s_model(example, tokenizer, world, alone, folder):
    hf = example.transformers
    rows, pieces = zip(*map(chat, range(30)), strict=True)
    too_long = {"messages": [{"role": role, "content": "x" * 99} for role in ("user", "assistant")]}
    write_chats(world, folder / "chats.jsonl", [*rows, too_long])
    if world.rank == 0:
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = hf.LlamaConfig(vocab_size=258, num_hidden_layers=1, initializer_range=0.3, **sizes)
        hf.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
        tokenizer.save_pretrained(folder / "tiny")
    world.barrier()

    def arguments(run):
        flags = [folder / "chats.jsonl", "--model", folder / "tiny", "--run", folder / run]
        flags += ["--length", 128, "--batch", 3, "--lr", 0.01, "--merge"]
        return example.parser.parse_args(map(str, flags))

    train, validation = map(unpacked, example.prepare(world, tokenizer, arguments("cut")))
    assert sorted(train + validation) == sorted(expected(tokenizer, each) for each in pieces)

    # The second epoch is made the best, so that neither the first nor the last would pass.
    save = hpcload.Run.save
    penalties = iter([9, 0, 9])
    step = hpcload.Run.step

    def fail_in_the_last_epoch(run):
        if len(saved) == 2:
            raise InterruptedError
        step(run)

    def save_with_penalty(run, loss):
        saved.append(loss)
        return save(run, loss + next(penalties))

    saved = []
    with mock.patch.object(hpcload.Run, "save", save_with_penalty):
        failing = mock.patch.object(hpcload.Run, "step", fail_in_the_last_epoch)
        with failing, pytest.raises(InterruptedError):
            example.main(world, arguments("cut"))
        example.main(world, arguments("cut"))
    assert len(saved) == 3
    if world.rank > 0:
        return

    example.main(alone, arguments("whole"))
    for name in "loss", "validation_loss":
        whole = logged(folder / "whole", name)
        np.testing.assert_allclose(logged(folder / "cut", name), whole, rtol=1e-4)
    before = plain_loss(hf.AutoModelForCausalLM.from_pretrained(folder / "tiny"), validation)
    assert saved[1] < before - 0.5 and saved[1] != pytest.approx(saved[2], rel=1e-3)
    for name in "adapter", "model":
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "cut" / name)
        assert plain_loss(model, validation) == pytest.approx(saved[1], rel=1e-5)
        assert hf.AutoTokenizer.from_pretrained(folder / "cut" / name).chat_template == TEMPLATE


@pytest.mark.parametrize("tools", [{}, {"tools": None}, {"tools": []}], ids=str)
def test_a_file_needs_no_tools(example, tokenizer, world, folder, tools):
    row, pieces = chat(1)
    write_chats(world, folder / "chats.jsonl", [row | tools])
    made = example.tokenise(tokenizer, example.open_chats(world, str(folder / "chats.jsonl"))[:])
    assert (tuple(made["tokens"][0]), tuple(made["labels"][0])) == expected(tokenizer, pieces)


def test_a_template_that_rewrites_earlier_turns_gives_a_document_a_reply(example, tokenizer):
    only_the_last = "(m.content if loop.last else m.content.split('|')[-1])"
    tokenizer.chat_template = TEMPLATE.replace("m.content", only_the_last)
    turns = [("user", "a"), ("assistant", "hm|b"), ("user", "c"), ("assistant", "so|d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    found = list(example.documents(tokenizer, messages, []))
    replies = [[text[start:end] for start, end in spans] for text, spans in found]
    assert replies == [["hm|b<e>"], ["so|d<e>"]] and "hm" not in found[1][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m.tool_calls", "[]", "leaves out the tool 'add'"),
        ("tools or []", "[]", "leaves out the tool 'add'"),
        ("<s>assistant\n", "<s>assistant\n<think>", "does not follow its prompt"),
    ],
    ids=["calls", "tools", "prompt"],
)
def test_a_template_that_would_teach_another_text_is_refused(example, tokenizer, old, new, message):
    tokenizer.chat_template = TEMPLATE.replace(old, new)
    messages = list(map(example.for_template, chat(0)[0]["messages"]))
    with pytest.raises(hpcload.DataError, match=message):
        list(example.documents(tokenizer, messages, TOOLS))


def test_a_model_that_ignores_positions_is_refused(example):
    hf = example.transformers
    torch.manual_seed(0)
    config = hf.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=2, initializer_range=0.3)
    with pytest.raises(ValueError, match="see each other"):
        example.require_documents_apart(hf.BloomForCausalLM(config).eval())
