"""Training without end, which saves only when it is asked to."""

import json
import os
import time
from functools import partial

import torch
import torch.distributed as dist
from flytekit import task
from torch.distributed.tensor import Shard, distribute_tensor
from trainers import with_lightning, with_transformers

from flytekitplugins_elastic import Elastic, checkpoint, resumable

NEVER = 10**6


def with_shards(strike):
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    state = {"weights": distribute_tensor(torch.zeros(1 << 20), mesh, [Shard(0)]), "step": 0}
    checkpoint.load(into=state)
    assert (state["weights"].to_local() == state["step"]).all()
    for step in range(state["step"], NEVER):
        strike(step, [])
        dist.all_reduce(torch.ones(3))
        state["weights"] += 1
        if checkpoint.should_save():
            checkpoint.save(state | {"step": step + 1}, step=step + 1)


@task(task_config=Elastic("1:2", rdzv_configs={"last_call_timeout": 0}))
def train(folder: str, library: str, base: str) -> None:
    def strike(step, samples):
        with open(f"{folder}/batches", "a") as log:
            print(json.dumps([step, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]), samples]), file=log)
        time.sleep(0.05)

    if library == "transformers":
        with_transformers(partial(resumable, every=NEVER), strike, base, size=96, num_train_epochs=1000)
    elif library == "lightning":
        with_lightning(partial(resumable, every=NEVER), strike, size=96, max_epochs=1000)
    else:
        with_shards(strike)
