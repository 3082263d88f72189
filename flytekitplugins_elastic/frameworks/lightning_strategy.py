"""Fits a Lightning Trainer's strategy to the workers that this round has."""

from __future__ import annotations

import os
from typing import Any

from ..engine.agent.environment import MAX_NODES
from ..engine.worker.failures import SetupError
from .patches import class_names, refuse

_UNSUPPORTED = {"DeepSpeedStrategy": "DeepSpeed", "XLAStrategy": "XLA", "SingleDeviceXLAStrategy": "XLA"}


def data_parallel_size(strategy: Any) -> int:
    size: int = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)
    return size


def refuse_strategy(strategy: Any) -> None:
    names = class_names(strategy)
    for name in names & _UNSUPPORTED.keys():
        refuse(_UNSUPPORTED[name])
    if "FSDPStrategy" in names:
        refuse("FSDPStrategy, which is FSDP1", "use ModelParallelStrategy with fully_shard")
    if not names & {"DDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"}:
        refuse(type(strategy).__name__)
    if getattr(strategy, "_start_method", "popen") != "popen":
        refuse("a strategy that starts its own processes", 'use strategy="ddp"')


def fit_to_the_job(trainer: Any) -> None:
    """Left alone, Lightning raises if `num_nodes` is wrong, or trains a model of its own on each node."""
    connector, workers = trainer._accelerator_connector, int(os.environ["LOCAL_WORLD_SIZE"])
    nodes, devices = int(os.environ["GROUP_WORLD_SIZE"]), list(connector._parallel_devices)
    if workers == 1 and os.environ[MAX_NODES] == "1" and len(devices) == 1 and trainer.num_nodes == 1:
        return
    if nodes * workers != int(os.environ["WORLD_SIZE"]):
        refuse("nodes with different numbers of workers, which Lightning cannot run", "set nproc_per_node to a count")
    devices = devices[:1] * workers if devices[0].type == "cpu" else devices[:workers]
    if len(devices) < workers:
        raise SetupError(f"The Trainer has {len(devices)} devices for {workers} workers: leave `devices` out.")
    connector._num_nodes_flag, connector._parallel_devices = nodes, devices
    # Also in a round of one worker, since DDP shuffles differently and the job may grow in the middle of an epoch.
    if "SingleDeviceStrategy" in class_names(trainer.strategy):
        connector._strategy_flag = "ddp"
        connector._init_strategy()
    trainer.strategy.parallel_devices = devices
    connector._lazy_init_strategy()
