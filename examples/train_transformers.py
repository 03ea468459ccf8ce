"""Train LoRA adapters on packed documents with Transformers' Trainer.

    hpcload launch -n 2 -- python examples/train_transformers.py

Run it again, on any number of ranks, and it goes on from its last checkpoint. The model is tiny
and the documents count upwards, so that nothing is downloaded.
"""

import argparse

import numpy as np
import peft
import torch
import transformers

import hpcload

TOKENS = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--run", default="runs/transformers")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

world = hpcload.init()
rng = np.random.default_rng(0)
documents = [
    {"input_ids": (rng.integers(TOKENS) + np.arange(rng.integers(3, 20))) % TOKENS}
    for _ in range(400)
]
train, test = hpcload.Store.from_dataset(world, documents).split([0.9, 0.1])

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=TOKENS,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
)
lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)

args = transformers.TrainingArguments(
    options.run,
    num_train_epochs=options.epochs,
    learning_rate=0.01,
    gradient_accumulation_steps=2,
    save_steps=5,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
trainer = hpcload.transformers.Trainer(
    world,
    model,
    args,
    train_dataset=train.packed("input_ids", 32),
    eval_dataset=test.packed("input_ids", 32),
    global_batch_size=7,
)
trainer.train(resume_from_checkpoint=True)
loss = trainer.evaluate()["eval_loss"]
if world.rank == 0:
    print(f"test loss {loss:.6f}")
