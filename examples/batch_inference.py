"""A hand-written loop that writes predictions to files, and goes on after a killed worker and a lost node.

A file holds the same samples at any number of nodes and appears only when it is whole, so the files that exist are all
the state that there is.
"""

import os
import signal
from pathlib import Path

import fsspec
import numpy as np
import torch
from flytekit import FlyteDirectory, task

from flytekitplugins_elastic import Elastic, heartbeat

SAMPLES_PER_FILE = 100
FOLDER = "elastic-agent://predictions"  # For an output that does not fit in memory, use a blob store's URI.


def sabotage(part: int) -> None:
    """What a real cluster does by itself."""
    pid = {7: os.getpid(), 15: int(os.environ["FLYTE_ELASTIC_AGENT_PID"])}.get(part)
    files = fsspec.filesystem("elastic-agent")
    if pid and not files.exists(f"killed-at-{part}"):
        files.touch(f"killed-at-{part}")
        os.kill(pid, signal.SIGKILL)


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def predict(samples: int) -> FlyteDirectory:
    torch.distributed.init_process_group("gloo")
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 3).eval(), torch.randn(samples, 8)

    files, folder = fsspec.url_to_fs(FOLDER)
    for part, indices in enumerate(torch.arange(samples).split(SAMPLES_PER_FILE)):
        path = f"{folder}/part-{part:05d}.npz"
        if part % world_size != rank or files.exists(path):
            continue
        sabotage(part)
        with torch.inference_mode():
            scores = model(inputs[indices])
        with files.open(path, "wb") as file:
            np.savez(file, indices=indices.numpy(), scores=scores.numpy())
        print(f"wrote part {part}")
        heartbeat()
    torch.distributed.barrier()  # Every rank has closed its files.
    return FlyteDirectory(FOLDER)


if __name__ == "__main__":
    parts = sorted(Path(predict(samples=1950).download()).iterdir())
    indices = np.concatenate([np.load(part)["indices"] for part in parts])
    print(f"{len(parts)} files, with every sample once and in order: {indices.tolist() == list(range(1950))}")
