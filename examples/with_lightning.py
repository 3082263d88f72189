"""Lightning on the handwritten digits, on two nodes. A killed worker costs a few batches, not the epoch."""

import os
import signal

import lightning
import torch
from flytekit import task
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from flytekitplugins_elastic import Elastic, resumable


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def on_train_start(self) -> None:
        self.print(f"starting at step {self.global_step}")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if (self.global_rank, self.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 150, "0"):
            os.kill(os.getpid(), signal.SIGKILL)  # What a real cluster does by itself.
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def train(epochs: int) -> float:
    lightning.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    training, held_out = random_split(digits, [1437, 360])
    trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    resumable(trainer).fit(Classifier(), DataLoader(training, 32, shuffle=True), DataLoader(held_out, 180))
    return trainer.callback_metrics["accuracy"].item()


if __name__ == "__main__":
    print(f"held-out accuracy: {train(epochs=15):.1%}")
