"""A case with a best model and TensorBoard, as a task whose pods each write to a disk of their own."""

import importlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import psutil
import torch.distributed as dist
from flytekit import task
from matrix import data, records

from flytekitplugins_elastic import Elastic, resumable


@task(task_config=Elastic())
def run_on_pods(library: str, folder: str) -> str:
    """A file `STEP-RANK-worker` scripts one kill, and `hold-STEP` keeps the job from going further."""
    here, cases, trainers = Path(folder), importlib.import_module(f"matrix.{library}_cases"), []
    pod_started = psutil.Process(int(os.environ["FLYTE_ELASTIC_AGENT_PID"])).create_time()
    (disk := here / f"disk-{socket.gethostname()}-{pod_started:.0f}").mkdir(exist_ok=True)
    os.chdir(disk)

    def case():
        if library == "lightning":
            return cases.CALLBACKS["ModelCheckpoint"]() | cases.LOGGERS["TensorBoardLogger"]()
        return cases.BEST | cases.LOGGERS["TensorBoardCallback"]()

    def prepare(trainer):
        trainers.append(trainer)
        return resumable(trainer)

    def strike(*_):
        step = trainers[0].global_step if library == "lightning" else trainers[0].state.global_step
        while (here / f"hold-{step}").exists():
            (here / f"held-{step}-{data.rank()}").touch()
            time.sleep(0.02)
        if (kill := here / f"{step}-{data.rank()}-worker").exists():
            kill.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    result = records.plain(cases.train(case, prepare, strike, lambda: None))
    best = [None] * data.ranks()
    dist.all_gather_object(best, result["best" if library == "lightning" else "weights"])
    return json.dumps(result | {"every rank has the best": all(each == best[0] for each in best)})
