"""The task that the suite `shards` runs."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import task
from torch.distributed.tensor import DTensor, Shard

from flytekitplugins_elastic import Elastic, checkpoint

NODES, SHARE, TENSORS = 4, 256 << 20, 64


@task(task_config=Elastic(nnodes=NODES, max_restarts=10))
def hold_shards(folder: str) -> None:
    """Saves step N once a file `save-N` appears."""

    def note(**event: object) -> None:
        with open(f"{folder}/events", "a") as events:
            events.write(json.dumps({"time": time.time(), "rank": dist.get_rank(), **event}) + "\n")

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (NODES,))
    pieces = [torch.full((SHARE // TENSORS // 4,), float(dist.get_rank())) for _ in range(TENSORS)]
    state = {"weights": [DTensor.from_local(piece, mesh, [Shard(0)]) for piece in pieces], "step": -1}
    reused = []
    dist.barrier()
    note(kind="loading")
    checkpoint.load(into=state)
    dist.barrier()
    note(kind="loaded", step=state["step"])
    while True:
        state["step"] += 1
        while not Path(folder, f"save-{state['step']}").exists():
            time.sleep(0.01)
        for piece in pieces:  # Or it would be kept once, as a frozen tensor.
            piece.add_(1)
        reused = reused or [piece.clone() for piece in pieces]
        took = {}
        for name, action in (
            ("copy", lambda: [to.copy_(piece) for to, piece in zip(reused, pieces, strict=True)]),  # noqa: B023
            ("save", lambda: checkpoint.save(state, step=state["step"])),
        ):
            dist.barrier()
            began = time.perf_counter()
            action()
            took[name] = time.perf_counter() - began
        note(kind="saved", step=state["step"], **took)
