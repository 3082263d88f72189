"""Trainers with their default loggers and checkpoints, which say how far their set-up came before a pause."""

import dataclasses
import json
import os
import time
from pathlib import Path

import torch
from flytekit import task
from torch.utils.data import DataLoader
from trainers import BATCH, Tokens, digest, loss_of, network

from flytekitplugins_elastic import Elastic, resumable

STEPS, HELD_STEP = 12, 7


def strike(folder, step):
    """While the file `hold` is there, the job stays at one step. `fault` then makes the last rank fail."""
    while step == HELD_STEP and (folder / "hold").exists():
        time.sleep(0.02)
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if step == HELD_STEP and is_last and (folder / "fault").exists():
        (folder / "fault").unlink()
        raise RuntimeError("a fault")


def note_wrappers():
    """The times at which DDP is set up."""
    times = []

    def note(parent, *_):
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel):
            times.append(time.time())

    torch.nn.modules.module.register_module_module_registration_hook(note)
    return times


def with_transformers(folder, variant):
    import datasets
    import transformers

    class Trainer(transformers.Trainer):
        def create_optimizer(self, *args):
            if variant == "freezes":
                self.model.transformer.h[0].requires_grad_(False)
            if variant == "DDP's options":  # As `gradient_checkpointing` does in Transformers 4.
                self.accelerator.ddp_handler.find_unused_parameters = False
            return super().create_optimizer(*args)

        def training_step(self, *args):
            strike(folder, self.state.global_step)
            return super().training_step(*args)

    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": 0.01, "save_steps": 2}
    settings["report_to"] = "none"  # Older releases use every tracker that is installed.
    settings["ddp_find_unused_parameters"] = False if variant == "second run" else None
    args = transformers.TrainingArguments(folder / "out", use_cpu=True, bf16=variant == "bf16", **settings)
    transformers.set_seed(0)
    texts = datasets.load_dataset("text", data_files=f"{folder}/../texts.txt", cache_dir=f"{folder}/cache")["train"]
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/../base")
    with args.main_process_first(local=False):
        rows = texts.map(lambda row: {key: [*map(int, row["text"].split())] for key in ("input_ids", "labels")})
    if variant == "second run":  # The first Trainer lives on, with its wrapper around the same model.
        first = transformers.Trainer(model, dataclasses.replace(args, max_steps=2), train_dataset=rows)
        resumable(first).train()
    resumable(Trainer(model, args, train_dataset=rows), every=2).train()
    return model


def with_lightning(folder, variant):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.rows = Tokens(36)
            if variant == "counts steps":
                assert self.trainer.estimated_stepping_batches == STEPS
            if variant == "logs" and self.trainer.is_global_zero:
                Path(self.trainer.logger.log_dir, "note.txt").write_text("set up")

        def train_dataloader(self):
            return DataLoader(self.rows, BATCH, shuffle=True)

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.network = network()
            if variant == "FSDP2":
                torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            strike(folder, self.global_step)
            self.log("loss", loss := loss_of(self.network, batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    class ModuleWithSetup(Module):
        def setup(self, stage):
            assert self.trainer.checkpoint_callback.dirpath.endswith("version_0/checkpoints")

    lightning.seed_everything(0, verbose=False)
    strategy = ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1) if variant == "FSDP2" else "auto"
    settings = {"max_steps": STEPS, "max_epochs": 2, "log_every_n_steps": 1}
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, default_root_dir=folder / "out", **settings)
    module = ModuleWithSetup() if variant == "setup" else Module()
    resumable(trainer, every=2).fit(module, Data())
    if variant == "first run":
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder / "out", **settings)
        resumable(trainer).fit(module, Data())
    return module


@task(task_config=Elastic())
def train_beside_standbys(folder: str, library: str, variant: str) -> str:
    wrappers = note_wrappers()
    model = {"transformers": with_transformers, "lightning": with_lightning}[library](Path(folder), variant)
    return json.dumps({"weights": digest(model), "wrapped_at": wrappers})
