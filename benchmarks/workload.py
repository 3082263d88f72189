"""The program that is measured: a small DDP model with AdamW, under whichever launcher BENCH names."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

SETTINGS = json.loads(os.environ["BENCH"])


def note(**event: object) -> None:
    with open(f"{SETTINGS['folder']}/events", "a") as events:
        events.write(json.dumps({"time": time.time(), "pid": os.getpid(), **event}) + "\n")


def train(steps: int) -> None:
    dist.init_process_group("gloo")
    rank, width = dist.get_rank(), SETTINGS.get("width", 32)
    network = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    model = nn.parallel.DistributedDataParallel(network)
    model = torch.compile(model) if SETTINGS.get("compiles") else model
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(SETTINGS.get("batch", 8), width)
    first = 0
    if state := load():
        network.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"] + 1
    for step in range(first, steps):
        began = time.time()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if rank == 0 or step == first:
            note(step=step, rank=rank, size=dist.get_world_size(), first=step == first, took=time.time() - began)
        if (every := SETTINGS.get("save_every")) and step % every == 0:
            save({"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
        if pause := SETTINGS.get("pause"):
            time.sleep(pause)
    dist.destroy_process_group()


def save(state: dict) -> None:
    began = time.time()
    if SETTINGS["launcher"] == "ours":
        plugin.checkpoint.save(state, step=state["step"])
    elif dist.get_rank() == 0:
        torch.save(state, f"{SETTINGS['folder']}/next.pt")
        os.replace(f"{SETTINGS['folder']}/next.pt", f"{SETTINGS['folder']}/last.pt")
    if dist.get_rank() == 0:
        note(saved=state["step"], took=time.time() - began)


def load() -> dict | None:
    if not SETTINGS.get("save_every"):
        return None
    if SETTINGS["launcher"] == "ours":
        return plugin.checkpoint.load()
    path = f"{SETTINGS['folder']}/last.pt"
    return torch.load(path) if os.path.exists(path) else None


if SETTINGS["launcher"] in ("torchrun", "run"):
    train(SETTINGS["calls"][0])
    sys.exit()

from flytekit import task  # noqa: E402

if SETTINGS["launcher"] == "ours":
    import flytekitplugins_elastic as plugin
else:
    import flytekitplugins.kfpytorch as plugin


@task(task_config=plugin.Elastic(**SETTINGS["config"]))
def train_task(steps: int) -> None:
    train(steps)


if __name__ == "__main__":
    for steps in SETTINGS["calls"]:
        called = time.time()
        train_task(steps=steps)
        note(call_took=time.time() - called)
