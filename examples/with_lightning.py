"""Lightning with DDP. Its checkpoints go to the agent's memory, so a killed worker resumes from there."""

import os
import signal

import fsspec
import lightning
import torch
from flytekit import task
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from flytekitplugins_elastic import Elastic

LAST = "elastic-agent://checkpoints/last.ckpt"


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)

    def on_train_start(self) -> None:
        self.print(f"starting at epoch {self.current_epoch}")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if (self.global_rank, self.current_epoch, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 3, "0"):
            os.kill(os.getpid(), signal.SIGKILL)  # What a real cluster does by itself.
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


@task(task_config=Elastic(nproc_per_node=2, max_restarts=1))
def train(epochs: int) -> float:
    x = torch.linspace(-2, 2, 256).unsqueeze(1)
    model = Line()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_epochs=epochs,
        callbacks=[ModelCheckpoint("elastic-agent://checkpoints", filename="last", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    resume = LAST if fsspec.filesystem("elastic-agent").exists(LAST) else None
    trainer.fit(model, DataLoader(TensorDataset(x, 3 * x), batch_size=16, shuffle=True), ckpt_path=resume)
    return model.layer.weight.item()


if __name__ == "__main__":
    print(f"slope: {train(epochs=6):.2f}")
