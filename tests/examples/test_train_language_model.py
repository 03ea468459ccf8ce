"""The example, with a GPT-2 so small that it needs no download."""

import json
import re

import pytest

from tests.cluster.launch import ROOT

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "examples/train_language_model.py"
STEPS = 60


@pytest.fixture
def tiny(tmp_path):
    import tokenizers
    import torch
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: k for k, token in enumerate([*letters, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tiny")
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["metrics"]["loss"]) for line in lines]


def test_killed_on_2_ranks_and_resumed_on_3_it_ends_on_the_same_bits(start, tmp_path, tiny):
    flags = ["--model", tiny, "--length", 64, "--steps", STEPS, "--lr", 0.01, "--save-every", 5]
    flags += ["--code", ROOT / "hpcload/comm/*.py", "--reproducible", "--run"]
    whole, cut = start(SCRIPT, 1, arguments=[*flags, "whole"]), tmp_path / "cut"
    killed = start(SCRIPT, 2, arguments=[*flags, cut])
    killed.until(lambda: any(cut.glob("checkpoints/*[0-9]")), 180)
    killed.kill()
    resumed, whole = start(SCRIPT, 3, arguments=[*flags, cut]).wait(180).ok(), whole.wait(180).ok()
    assert 0 < int(re.search(r"at step (\d+)", resumed.out)[1]) < STEPS
    assert resumed.out.splitlines()[1:] == whole.out.splitlines()[1:]
    assert losses(cut) == losses(tmp_path / "whole") and "Warning" not in resumed.err
    saved = [(run / "model/model.safetensors").read_bytes() for run in (cut, tmp_path / "whole")]
    assert saved[0] == saved[1]
    before, after = re.findall(r"code ([\d.]+), prose ([\d.]+)", whole.out)[:2]
    assert all(float(new) < float(old) / 5 for old, new in zip(before, after, strict=True))


def mask_lines(path):
    """Return the code with which a page or a program makes `mask` from `segments`."""
    lines = [line.strip() for line in path.read_text().splitlines()]
    return "\n".join(k for k in lines if re.match(r"(dtype|visible|hidden|mask) = ", k))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("path", [SCRIPT, ROOT / "docs/language-models.md"], ids=lambda x: x.name)
def test_the_mask_gives_the_logits_of_unpacked_documents(tiny, attention, path):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, attn_implementation=attention)
    documents = torch.tensor([5, 6, 7]), torch.tensor([8, 9, 10, 11])
    tokens = torch.cat([*documents, torch.tensor([0])])[None]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0]])
    names = {"torch": torch, "model": model, "segments": torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]])}
    exec(mask_lines(path), names)
    packed = model(tokens, attention_mask=names["mask"], position_ids=positions).logits
    unpacked = torch.cat([model(each[None]).logits for each in documents], 1)
    torch.testing.assert_close(packed[:, :-1], unpacked)
