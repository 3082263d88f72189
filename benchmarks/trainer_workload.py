"""A Trainer of Transformers or Lightning with default options, under whichever launcher BENCH names."""

import json
import os
import sys
import time

SETTINGS = json.loads(os.environ["BENCH"])
VOCABULARY, LENGTH, SAMPLES, BATCH = 512, 64, 4096, 8


class Stopwatch:
    def __init__(self) -> None:
        self._is_first, self._began, self._ended = True, 0.0, 0.0

    def begin(self) -> None:
        self._began = time.time()

    def end(self, step: int) -> None:
        rank, size, now = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), time.time()
        if rank == 0 or self._is_first:
            event = {"time": now, "pid": os.getpid(), "step": step, "rank": rank, "size": size, "first": self._is_first}
            with open(f"{SETTINGS['folder']}/events", "a") as events:
                print(json.dumps(event | {"took": now - self._began, "gap": self._began - self._ended}), file=events)
        self._is_first, self._ended = False, time.time()


def prepare(trainer):
    """torchrun's side neither saves nor resumes, which is to its advantage."""
    return plugin.resumable(trainer) if SETTINGS["launcher"] == "ours" else trainer


def with_transformers(steps: int) -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class Timing(TrainerCallback):
        def on_step_begin(self, *_, **__) -> None:
            stopwatch.begin()

        def on_step_end(self, args, state, control, **_) -> None:
            stopwatch.end(state.global_step)

    torch.manual_seed(0)
    stopwatch, tokens = Stopwatch(), torch.randint(VOCABULARY, (SAMPLES, LENGTH))
    shape = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    args = TrainingArguments(f"{SETTINGS['folder']}/out", max_steps=steps, use_cpu=True)
    data = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)
    prepare(Trainer(model, args, train_dataset=data, callbacks=[Timing()])).train()


def with_lightning(steps: int) -> None:
    import lightning
    import torch
    from torch import nn

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(LENGTH, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10))

        def on_train_batch_start(self, *_) -> None:
            stopwatch.begin()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def on_train_batch_end(self, *_) -> None:
            stopwatch.end(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    torch.manual_seed(0)
    stopwatch = Stopwatch()
    data = torch.utils.data.TensorDataset(torch.randn(SAMPLES, LENGTH), torch.randint(10, (SAMPLES,)))
    layout = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, default_root_dir=SETTINGS["folder"], **layout)
    prepare(trainer).fit(Classifier(), torch.utils.data.DataLoader(data, BATCH, shuffle=True))


def train(steps: int) -> None:
    {"transformers": with_transformers, "lightning": with_lightning}[SETTINGS["library"]](steps)


if SETTINGS["launcher"] == "torchrun":
    train(SETTINGS["calls"][0])
    sys.exit()

from flytekit import task  # noqa: E402

import flytekitplugins_elastic as plugin  # noqa: E402


@task(task_config=plugin.Elastic(**SETTINGS["config"]))
def train_task(steps: int) -> None:
    train(steps)


if __name__ == "__main__":
    train_task(steps=SETTINGS["calls"][0])
