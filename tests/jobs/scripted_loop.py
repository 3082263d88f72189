"""A training loop that reports what it sees to a folder, and takes its orders from there."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from large_parts import MidSave, assert_filled, filled

from flytekitplugins_elastic import checkpoint, log_metrics


class Text(str):
    """An input or output whose conversion the test can fail or hold up."""


def folder():
    return Path(os.environ["SCRIPT_FOLDER"])


def pod_name():
    return os.environ.get("_F_WN") or os.environ.get("_F_PN")


def tell(event, **details):
    with open(folder() / "events", "a") as events:
        events.write(json.dumps({"event": event, "pod": pod_name(), "time": time.time(), **details}) + "\n")


def to_text(value):
    if pod_name():
        tell("storing")
        if (folder() / "hold-gil").exists():
            ctypes.PyDLL(None).sleep(int((folder() / "hold-gil").read_text()))
        while (folder() / "hold-output").exists():
            time.sleep(0.02)
    return str(value)


def from_text(text):
    if (folder() / f"bad-input-{pod_name()}").exists():
        raise ValueError("the input is unreadable")
    return Text(text)


def stall():
    tell("stalled")
    time.sleep(1000)


def on_sigterm(*_):
    time.sleep(0.5)  # Longer than a worker with no handler gets.
    tell("graceful")
    sys.exit()


def loop(greeting, final_error, recoverable_error):
    tell("started")
    if (folder() / f"out-of-memory-{pod_name()}").exists():
        tell("out of memory")
        time.sleep(1000)
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    store = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    state = checkpoint.load()
    step = first = state["step"] + 1 if state else 0
    if state:
        assert_filled(state["weights"], state["step"])
    mode = "train"
    while True:
        orders = folder() / f"order-{store}-{rank}"
        order = orders.read_text() if orders.exists() else ""
        if order == "raise":
            raise final_error("the real cause")
        if order == "raise recoverable":
            raise recoverable_error("worth another try")
        if order == "raise at length":
            raise ValueError(f"first {'x' * 50_000_000} last")
        if order == "return":
            break
        if mode == "train":
            votes = torch.tensor([order == "finish", order == "idle"], dtype=torch.int)
            dist.all_reduce(votes)
            with MidSave(stall) if order == "stall in a save" else contextlib.nullcontext():
                checkpoint.save({"step": step, "weights": filled(step)}, step=step)
            log_metrics({"loss": 1 / (step + 1)}, step)
            if step == first + 1:
                restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
                tell("up", store=store, rank=rank, size=size, restarts=restarts, resumed_at=first)
            step += 1
            if votes[0]:
                break
            if votes[1]:
                mode = "idle"
                signal.signal(signal.SIGTERM, on_sigterm)  # Not before: Python runs no handler inside a collective.
                tell("idle", store=store)
        time.sleep(0.05)
    tell("returned")
    return Text(f"{greeting} from {size}")
