"""hpcload.transformers.Trainer on real ranks, against one plain PyTorch process."""

import copy
import os
from unittest import mock

import numpy as np
import pytest
import torch

import hpcload
from hpcload.errors import ArgumentError, CheckpointError

pytestmark = [pytest.mark.mpi, pytest.mark.slow]
RATE = 0.3
TINY = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def hf(world):
    """Transformers, whose state, process group and variables end with the test."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo"):
        import transformers
        from accelerate.state import AcceleratorState

        if world.num_nodes > 1:
            del os.environ["GLOO_SOCKET_IFNAME"]
        yield transformers
        AcceleratorState._reset_state(reset_partial_state=True)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def arguments(hf, folder, **changes):
    plain = {
        "learning_rate": RATE,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": 2,
        "data_seed": 5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return hf.TrainingArguments(str(folder), **plain | changes)


def make(hf, kind):
    """Return a model and 13 samples. BERT accepts num_items_in_batch and ignores it."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 20, (13, 6))
    labels = np.where(rng.random((13, 6)) < 0.5, tokens, -100)
    labels[::4] = -100
    labels[1::4, -1] = 3
    bert = hf.BertConfig(**TINY, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    if kind == "causal":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**TINY))
    elif kind == "masked":
        model = hf.BertForMaskedLM(bert)
    else:
        model = hf.BertForSequenceClassification(bert)
        labels = tokens[:, 0] % 2
    return model, {"input_ids": tokens, "labels": labels}


def one_process(alone, model, samples, loss_of, size, accumulate):
    """Return a trained copy, and each step's loss."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
    loader = hpcload.Loader(alone, range(samples), global_batch_size=size * accumulate, seed=5)
    losses = []
    for _ in loader.epochs(2):
        for indices in loader:
            optimizer.zero_grad()
            loss = loss_of(model, indices)
            loss.backward()
            optimizer.step()
            losses.append(loss.nan_to_num().item())
    return model, losses


def store_of(world, data):
    own = {name: np.array_split(rows, world.size)[world.rank] for name, rows in data.items()}
    return hpcload.Store.from_arrays(world, own)


def plain_loss(data):
    return lambda model, rows: model(**{k: torch.tensor(v[rows]) for k, v in data.items()}).loss


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "size", "accumulate"), [("causal", 3, 2), ("masked", 4, 3), ("rows", 1, 9)]
)
def test_weights_logs_and_evaluation_equal_one_process(
    hf, world, alone, folder, kind, size, accumulate
):
    model, data = make(hf, kind)
    expected, losses = one_process(alone, model, 13, plain_loss(data), size, accumulate)
    store = store_of(world, {k: v.astype(np.int16) for k, v in data.items()})
    args = arguments(
        hf,
        folder,
        gradient_accumulation_steps=accumulate,
        include_num_input_tokens_seen="all",
        per_device_eval_batch_size=2,
    )
    trainer = hpcload.transformers.Trainer(
        world, model, args, train_dataset=store, global_batch_size=size
    )
    trainer.train()
    assert_same(model, expected)
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(losses, abs=1e-4)
    assert trainer.state.num_input_tokens_seen == 2 * 13 * 6

    whole = expected(**{name: torch.tensor(value) for name, value in data.items()})
    output = trainer.predict(store)
    np.testing.assert_allclose(output.predictions, whole.logits.detach(), atol=1e-3)
    np.testing.assert_array_equal(output.label_ids, data["labels"])
    assert output.metrics["test_loss"] == pytest.approx(whole.loss.item(), abs=1e-4)
    assert trainer.evaluate(store)["eval_loss"] == pytest.approx(whole.loss.item(), abs=1e-4)


def speech_model(hf, reduction):
    sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    config = hf.Wav2Vec2Config(**TINY, **sizes, num_conv_pos_embedding_groups=2)
    config.ctc_loss_reduction = reduction
    config.num_conv_pos_embeddings = 2
    config.mask_time_prob = config.layerdrop = 0.0
    config.hidden_dropout = config.attention_dropout = 0.0
    config.activation_dropout = config.final_dropout = 0.0
    return hf.Wav2Vec2ForCTC(config)


@pytest.mark.parametrize("kind", ["batch norm", "speech", "segmentation"])
def test_models_of_images_and_speech_equal_one_process(hf, world, alone, folder, kind):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    data = {"pixel_values": rng.normal(size=(5, 3, 16, 16))}
    if kind == "batch norm":
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        model = hf.ResNetForImageClassification(config)
        data["labels"] = np.array([0, 1, -100, 1, 0])
    elif kind == "speech":
        model = speech_model(hf, "mean")
        data = {"input_values": rng.normal(size=(5, 20)), "labels": rng.integers(1, 20, (5, 3))}
        data["labels"][::2, 1:] = -100
    else:
        config = hf.SegformerConfig(num_encoder_blocks=1, hidden_sizes=[4], sr_ratios=[1])
        config.update({"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0})
        config.decoder_hidden_size = 4
        model = hf.SegformerForSemanticSegmentation(config)
        data["labels"] = rng.integers(0, 2, (5, 16, 16))
        data["labels"][::2, 4:] = 255
    data = {k: v if k == "labels" else v.astype(np.float32) for k, v in data.items()}
    expected, _ = one_process(alone, model, 5, plain_loss(data), 4, 1)
    hpcload.transformers.Trainer(
        world,
        model,
        arguments(hf, folder),
        train_dataset=store_of(world, data),
        global_batch_size=4,
    ).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-4, rtol=1e-3)


def test_a_collator_and_a_loss_of_the_users_own(hf, world, alone, folder):
    model, data = make(hf, "causal")
    texts = [{"input_ids": row[: 2 + k % 5], "id": k} for k, row in enumerate(data["input_ids"])]

    def collate(samples):
        rows = [torch.tensor(sample["input_ids"]) for sample in samples]
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    class Summing(hpcload.transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"]).logits[:, :-1].mT
            total = torch.nn.functional.cross_entropy(
                logits, inputs["labels"][:, 1:], reduction="sum"
            )
            return total / num_items_in_batch

    def loss_of(model, rows):
        return model(**collate([texts[k] for k in rows])).loss

    expected, losses = one_process(alone, model, 13, loss_of, 2 * world.size, 2)
    args = arguments(hf, folder, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    args.logging_steps = 500
    output = Summing(world, model, args, train_dataset=texts, data_collator=collate).train()
    assert_same(model, expected)
    assert output.training_loss == pytest.approx(np.mean(losses), abs=1e-4)
    assert output.metrics["train_loss"] == output.training_loss


def test_a_resume_from_each_step_goes_on_exactly(hf, world, folder):
    _, data = make(hf, "causal")
    store = store_of(world, data)

    def train(checkpoint, size=3, accumulate=2, **changes):
        model, _ = make(hf, "causal")
        args = arguments(
            hf, folder, optim="adamw_torch", gradient_accumulation_steps=accumulate, **changes
        )
        hpcload.transformers.Trainer(
            world, model, args, train_dataset=store, global_batch_size=size
        ).train(checkpoint)
        world.barrier()
        return model

    whole = train(True, save_strategy="steps", save_steps=1)
    for step in 1, 3, 4:
        assert_same(train(folder / f"checkpoint-{step}"), whole)
    assert_same(train(folder / "checkpoint-4", max_steps=4), train(None, max_steps=4))
    with pytest.raises(CheckpointError, match="Keep the product"):
        train(True, size=4)
    if world.rank == 0:  # as a kill leaves it
        (folder / "checkpoint-6/trainer_state.json").write_text("{")
        (folder / "checkpoint-1/hpcload_position.json").unlink()
    world.barrier()
    assert_same(train(True, size=None), whole)
    with pytest.raises(CheckpointError, match="another trainer"):
        train(folder / "checkpoint-1")


def test_a_resume_may_change_a_mixtures_sources(hf, world, folder):
    _, data = make(hf, "causal")
    store = store_of(world, data)
    sources = {"a": store.subset(slice(9)), "b": store.subset(slice(9, 13))}
    for names, steps in ("a", 2), ("ba", 5), ("b", 7):  # with 2, 3 and 1 steps an epoch
        mixture = hpcload.mix({name: sources[name] for name in names}, dict.fromkeys(names, 1))
        loader = hpcload.Loader(world, mixture, global_batch_size=3)
        args = arguments(
            hf, folder, max_steps=steps, gradient_accumulation_steps=2, save_strategy="epoch"
        )
        trainer = hpcload.transformers.Trainer(
            world, make(hf, "causal")[0], args, train_dataset=loader
        )
        assert trainer.train(True).global_step == steps
        world.barrier()
    taken = {each["name"]: each["taken"] for each in loader.state_dict()["mixture"]["sources"]}
    assert sum(taken.values()) == 9 + (1 + 6 + 6) + 2 * 4
    assert taken["a"] in (9 + 6, 9 + 7)


def documents(world):
    rng = np.random.default_rng(1)
    texts = [rng.integers(1, 20, 2 + k % 6).astype(np.uint16) for k in range(15)]
    store = hpcload.Store.from_dataset(world, [{"tokens": text} for text in texts])
    return store.packed("tokens", 10)


def test_lora_on_packed_rows_equals_single_documents(hf, world, alone, folder):
    import peft

    rows = documents(world)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(make(hf, "causal")[0], lora)

    def loss_of(model, indices):
        batch = rows[indices]
        texts = [
            torch.tensor(tokens[segments == number].astype(np.int64))[None]
            for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True)
            for number in range(1, segments.max() + 1)
        ]
        total = sum(model(text, labels=text).loss * (text.numel() - 1) for text in texts)
        return total / sum(text.numel() - 1 for text in texts)

    expected, _ = one_process(alone, model, len(rows), loss_of, 3, 1)
    hpcload.transformers.Trainer(
        world, model, arguments(hf, folder), train_dataset=rows, global_batch_size=3
    ).train()
    assert_same(model, expected)


def test_packed_labels_say_what_is_scored(hf, world):
    from hpcload.transformers.inputs import Inputs

    def copy_tokens(samples):  # as DataCollatorForLanguageModeling does
        tokens = torch.tensor(np.stack([sample["input_ids"] for sample in samples]))
        return {"input_ids": tokens, "labels": tokens}

    texts = [
        {"tokens": [1, 2, 3], "labels": [-100, -100, 3], "mask": [0, 0, 1], "number": 0},
        {"tokens": [4, 5], "labels": [4, 5], "mask": [1, 1], "number": 1},
    ]
    store = hpcload.Store.from_dataset(
        world, [{name: np.array(value) for name, value in text.items()} for text in texts]
    )
    rows = store.packed(["tokens", "labels", "number"], 6, pad={"labels": 0})
    inputs = Inputs(copy_tokens, {"input_ids", "labels"})
    for made in inputs.of_stacked(rows[:]), inputs.of_collated(inputs.collate([rows[0]])):
        assert made["labels"].tolist() == [[-100, -100, 3, -100, 5, -100]]
        assert "number" not in made
    with pytest.raises(hpcload.DataError, match="would train on every token"):
        inputs.of_stacked(store.packed(["tokens", "mask"], 6)[:])


def test_what_cannot_be_right_is_refused(hf, world, folder):
    model, data = make(hf, "causal")
    store = store_of(world, data)

    def train(model=model, data=store, kind=hpcload.transformers.Trainer, **changes):
        kind(world, model, arguments(hf, folder, **changes), train_dataset=data).train()

    class Unweighed(hpcload.transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return torch.zeros(())

    with pytest.raises(ArgumentError, match="ignore_data_skip"):
        train(ignore_data_skip=True)
    with pytest.raises(ArgumentError, match=r"super\(\).training_step"):
        train(kind=Unweighed)
    bloom = hf.BloomConfig(vocab_size=20, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(ArgumentError, match="sees the one before"):
        train(hf.BloomForCausalLM(bloom), documents(world))
    with pytest.raises(ArgumentError, match="ctc_loss_reduction"):
        train(speech_model(hf, "sum"))


def test_bad_samples_count_in_no_step_or_prediction(hf, world, folder):
    model, data = make(hf, "rows")
    good = [0, 2, 8, 9, 10, 11, 12]  # none of the second batch, and one of the third

    class Samples:
        def __len__(self):
            return 13

        def __getitem__(self, k):
            return {name: rows[good[good.index(k)]] for name, rows in data.items()}

    def loader():
        return hpcload.Loader(world, Samples(), global_batch_size=3, shuffle=False, skip_bad=6)

    expected = copy.deepcopy(model)
    plain_loss(data)(expected, good).backward()
    torch.optim.SGD(expected.parameters(), RATE).step()
    args = arguments(hf, folder, gradient_accumulation_steps=5, num_train_epochs=1)
    trainer = hpcload.transformers.Trainer(world, model, args, train_dataset=loader())
    trainer.train()
    assert_same(model, expected)
    output = trainer.predict(loader())
    np.testing.assert_array_equal(output.label_ids, data["labels"][good])
    wanted = plain_loss(data)(expected, good).item()
    assert output.metrics["test_loss"] == pytest.approx(wanted, abs=1e-4)
