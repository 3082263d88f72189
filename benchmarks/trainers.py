"""Transformers, Lightning and torch.compile with default options, beside torchrun."""

import signal
import statistics
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from tests.support.servers import unused_port

from .goodput import DURATION, disturbed_steps
from .harness import Job, compare, medians, signal_all, tree

SIDES = ("ours", "torchrun")
WORKLOAD = str(Path(__file__).with_name("trainer_workload.py"))
TWO = {"nproc_per_node": 2, "max_restarts": 100}
UNDER_WAY = 20
"""Seconds of training before a fault. On a machine with no core to spare, importing ahead takes most of them."""


def workers_killed(library: str, side: str) -> dict[str, float]:
    with Job(side, TWO, workload=WORKLOAD, library=library) as job:
        job.start()
        job.first_step(rank=1)
        time.sleep(UNDER_WAY)
        times = [job.recovery(lambda: job.worker(1).kill()) for _ in range(3)]
    return {f"{library}: worker killed": statistics.median(times)}


def worker_killed_at_once(library: str, side: str) -> dict[str, float]:
    with Job(side, TWO, workload=WORKLOAD, library=library) as job:
        job.start()
        job.first_step(rank=1)
        return {f"{library}: worker killed after 1 s": job.recovery(job.worker(1).kill)}


def pod_lost(library: str, side: str) -> dict[str, float]:
    env = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": f"127.0.0.1:{unused_port()}", "OMP_NUM_THREADS": "1"}
    with Job(side, {"nnodes": "2:3", "max_restarts": 100}, workload=WORKLOAD, library=library) as job:
        pods = job.start_three(**env)
        time.sleep(3 * UNDER_WAY if side == "ours" else 1)  # Three nodes import on these cores.
        # Not the store's host, without which torchrun cannot go on. The rank above it moves down.
        lost = next(pod for rank in (1, 0) for pod in pods[1:] if job.worker(rank) in tree(pod))
        return {f"{library}: pod lost": job.recovery(partial(signal_all, tree(lost), signal.SIGKILL), size=2)}


def compiled(side: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, Job(side, TWO, compiles=True) as job:
        job.start(TORCHINDUCTOR_CACHE_DIR=cache)
        job.first_step(rank=1)
        time.sleep(UNDER_WAY)
        return {"torch.compile: worker killed": job.recovery(job.worker(1).kill)}


def goodput() -> None:
    with Job("ours", TWO, workload=WORKLOAD, library="transformers") as job:
        steps = disturbed_steps(job, victim=1)
    # The gap between two steps is the Trainer's loading and logging, and a save where there is one.
    gap, usual = (statistics.median(event[key] for event in steps) for key in ("gap", "took"))
    kept = {event["step"]: gap + (usual if event["first"] else event["took"]) for event in steps}
    restarts = [b["time"] - a["time"] - gap - usual for a, b in pairwise(steps) if b["first"]]
    saves = sum(event["gap"] - gap for event in steps if not event["first"])
    again = len(steps) - len(kept)
    print(
        f"transformers: goodput {sum(kept.values()) / DURATION:.1%} in {len(kept)} steps of {1000 * usual:.0f} ms\n"
        f"  {len(restarts)} restarts take {sum(restarts) / DURATION:.1%}: the first {restarts[0]:.2f} s, "
        f"and the median {statistics.median(restarts):.2f} s\n"
        f"  saves and other pauses take {saves / DURATION:.1%}, "
        f"and {again} steps that are done again {again * (gap + usual) / DURATION:.1%}",
        flush=True,
    )


def main(repeats: int) -> None:
    for library in ("transformers", "lightning"):
        for measure in (workers_killed, worker_killed_at_once, pod_lost):
            compare(medians(partial(measure, library), SIDES, repeats))
    compare(medians(compiled, SIDES, repeats))
    for _ in range(repeats):
        goodput()
