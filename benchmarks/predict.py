"""What `resumable` adds to a batch of `predict`, as the output grows. It should stay the same."""

import statistics
import time

import lightning
import torch
from flytekit import task
from torch.utils.data import DataLoader

from flytekitplugins_elastic import Elastic, resumable

BATCHES = (500, 5000)


class Embedder(lightning.LightningModule):
    """A batch takes a few milliseconds, and its output 24 KiB."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(768, 768) for _ in range(8)))

    def predict_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch[:, None].float().expand(-1, 768))


@task(task_config=Elastic())
def seconds(batches: int, is_resumable: bool) -> float:
    torch.set_num_threads(1)
    trainer = lightning.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    model, loader, began = Embedder(), DataLoader(range(8 * batches), 8), time.perf_counter()
    (resumable(trainer) if is_resumable else trainer).predict(model, loader)
    return (time.perf_counter() - began) / batches


def main(repeats: int) -> None:
    for batches in BATCHES:
        plain, kept = (
            statistics.median(seconds(batches=batches, is_resumable=each) for _ in range(repeats))
            for each in (False, True)
        )
        print(f"{batches} batches: {plain * 1e3:.2f} ms each, and resumable adds {(kept - plain) * 1e3:.2f} ms")
