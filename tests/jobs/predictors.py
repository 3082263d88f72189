"""Prediction under each library. `strike` sees the samples of each batch that is really predicted."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path

import torch
import trainers
from flytekit import task
from torch.utils.data import DataLoader, IterableDataset
from trainers import Tokens, network

from flytekitplugins_elastic import Elastic, resumable


class Loaded(Tokens):
    """Notes which samples it has loaded."""

    def __init__(self, size, loaded=None):
        super().__init__(size, is_random=False)
        self.loaded = [] if loaded is None else loaded

    def __getitem__(self, index):
        self.loaded.append(index)
        return super().__getitem__(index)


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def with_transformers(prepare, strike, base, data, noise=0, **arguments):
    import transformers

    class Trainer(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            strike(inputs["input_ids"][:, 0].tolist())
            loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
            return loss, logits + noise * torch.rand(()), labels

    seen = []

    def count(predicted, compute_result=True):
        seen.extend(predicted.label_ids)
        return {"seen": len(seen)}

    arguments |= {"per_device_eval_batch_size": 2, "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    args = transformers.TrainingArguments(tempfile.mkdtemp(dir=base), **arguments)
    model = transformers.GPT2LMHeadModel.from_pretrained(base)
    trainer = Trainer(model, args, compute_metrics=count, preprocess_logits_for_metrics=lambda each, _: each[..., 1:3])
    logits, labels, metrics = prepare(trainer).predict(data)
    metrics = {name: metrics[f"test_{name}"] for name in ("loss", "seen")}
    return {"logits": [row.tolist() for row in logits], "labels": [row.tolist() for row in labels], **metrics}


def with_lightning(prepare, strike, data, noise=0, seed=0, outputs=None, **arguments):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.collected = network(2), []

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            strike((samples := batch["input_ids"][:, 0]).tolist())
            scores = self.network(batch["input_ids"])[:, :2] + noise * torch.rand(())
            names = [f"sample {index}" for index in samples]
            return outputs(self, samples) if outputs else {"scores": scores, "both": (samples.numpy(), names)}

    lightning.seed_everything(seed, verbose=False)
    module = Module()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **arguments)
    loaders = [DataLoader(each, 2) for each in data] if isinstance(data, list) else DataLoader(data, 2)
    predictions = prepare(trainer).predict(module, loaders)
    return json.loads(json.dumps(module.collected or predictions, default=lambda value: value.tolist()))


@task(task_config=Elastic())
def predict(folder: str, library: str, base: str, size: int) -> str:
    """A file `kill-SAMPLE` scripts one kill, and `hold-SAMPLE` keeps the job from going further."""
    here = Path(folder)

    def strike(samples):
        if torch.distributed.is_initialized():  # No rank runs ahead, and a step that only some skipped would hang.
            torch.distributed.barrier()
        for sample in samples:
            while (here / f"hold-{sample}").exists():
                (here / f"held-{sample}-{os.environ['WORLD_SIZE']}").touch()
                time.sleep(0.02)
            if (kill := here / f"kill-{sample}").exists():
                kill.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        with open(here / "predicted", "a") as log:
            print(*samples, file=log)

    def prepare(trainer):
        return resumable(trainer, every=1)

    if library == "transformers":
        return json.dumps(with_transformers(prepare, strike, base, Loaded(size)))
    return json.dumps(with_lightning(prepare, strike, Loaded(size), enable_progress_bar=False))


@task(task_config=Elastic())
def train_and_predict(folder: str, base: str) -> str:
    """Two sharded runs, each followed by a prediction through a loader's workers. A file `kill` scripts one kill."""
    here, results = Path(folder), []

    def prepare(trainer):
        made.append(trainer)
        return resumable(trainer, every=1)

    def note(what):
        with open(here / "done", "a") as log:
            print(f"{what}-{os.environ['RANK']}", file=log)

    def step(model, inputs, *args, **kwargs):
        torch.distributed.barrier()
        sample = inputs["input_ids"][0, 0].item()
        if (len(results), sample) == (1, 14) and (here / "kill").exists():
            (here / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        note(f"predict-{len(results)}-{sample}")
        return type(trainer).prediction_step(trainer, model, inputs, *args, **kwargs)

    for epochs in (1, 2):
        made, arguments = [], {"num_train_epochs": epochs, "per_device_eval_batch_size": 2, "dataloader_num_workers": 1}
        trained = trainers.with_transformers(
            prepare,
            lambda *batch: note(f"train-{len(results)}-{batch}".replace(" ", "")),
            base,
            16,
            variant="FSDP2",
            **arguments,
        )
        (trainer,) = made
        trainer.prediction_step = step
        results.append([trained, trainer.predict(Loaded(21)).predictions[:, 0, :2].tolist()])
    return json.dumps(results)
