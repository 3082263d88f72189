"""Runs one case as an Elastic task, undisturbed or with a worker killed in every step."""

import gc
import importlib
import json
import os
import signal
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic, resumable
from flytekitplugins_elastic.frameworks.saver import Saver

from . import data, records

IMPORTED_LATER = {
    "lightning": ["adlfs", "gcsfs", "s3fs", "torch._dynamo", "flytekitplugins_elastic.frameworks.lightning_trainer"],
    "transformers": [
        *("datasets", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"),
        "flytekitplugins_elastic.frameworks.transformers_trainer",
    ],
    "MLflow": ["mlflow", "mlflow.store.tracking.file_store", "mlflow.tracking.context.registry"],
    "Wandb": ["wandb"],
    "TensorBoard": ["torch.utils.tensorboard"],
    "Stateful": ["torchdata.stateful_dataloader"],
}
"""For the cases with that word. Workers are forked from the tests' process, which spares each restart these imports."""


def cases_of(library):
    groups = importlib.import_module(f"matrix.{library}_cases").GROUPS
    return {name: case for group in groups.values() for name, case in group.items()}


@task(task_config=Elastic())
def run_case(library: str, name: str, folder: str, how: str) -> None:
    here, rank, restarts = Path(folder), data.rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # After every other kill the files are where they were. After the rest they are gone, as with a pod's disk.
    (disk := here / f"disk-{restarts // 2}").mkdir(exist_ok=True)
    os.chdir(disk)
    gc.freeze()
    torch.set_num_threads(1)
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_CONSOLE="off", WANDB_ERROR_REPORTING="false")
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")

    def kill(moment):
        if how == "killed" and not (here / f"killed-{moment}").exists():
            if dist.is_initialized():
                dist.barrier()
            if rank == restarts % data.ranks():
                (here / f"killed-{moment}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()

    def save(saver, step, describe, is_last=False, original=Saver.save):
        """Just before a save, all that a step does has been done: its logs, its evaluation and its files."""
        if step:
            kill(f"{step}-{is_last}")
        original(saver, step, describe, is_last)

    def note(place, batch, optimizers, model):
        rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        frozen = sorted(name for name, parameter in model.named_parameters() if not parameter.requires_grad)
        with open(here / f"batches-{rank}", "a") as file:
            print(
                json.dumps([place, records.plain(batch if isinstance(batch, list) else dict(batch)), rates, frozen]),
                file=file,
            )

    Saver.save = save
    prepare = (lambda trainer: trainer) if how == "without" else partial(resumable, every=1)
    train = importlib.import_module(f"matrix.{library}_cases").train
    result = train(cases_of(library)[name], prepare, note, partial(kill, "after"))
    (here / f"result-{rank}").write_text(json.dumps(records.plain(result)))


def run(library, name, ranks, folder, how):
    """For each rank, its result and each different batch that it trained on."""
    (here := folder / how).mkdir()
    for word, modules in IMPORTED_LATER.items():
        for module in modules if word.lower() in f"{library} {name}".lower() else ():
            importlib.import_module(module)
    config = Elastic(nproc_per_node=ranks, start_method="fork", max_restarts=20 if how == "killed" else 0)
    run_case.with_config(config)(library=library, name=name, folder=str(here), how=how)
    batches = [[*dict.fromkeys((here / f"batches-{rank}").read_text().splitlines())] for rank in range(ranks)]
    return [json.loads((here / f"result-{rank}").read_text()) | {"batches": batches[rank]} for rank in range(ranks)]
