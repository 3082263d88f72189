"""`flyte-elastic run` beside torchrun, with the same flags and the same script."""

import time

from .harness import Job, compare, medians


def start_and_restart(side: str) -> dict[str, float]:
    with Job("run" if side == "ours" else side, {"nproc_per_node": 4, "max_restarts": 1}, pause=0.01) as job:
        began = time.time()
        job.start()
        start = job.first_step()["time"] - began
        job.first_step(rank=3)
        return {"start, to the first step": start, "worker killed, to the next step": job.recovery(job.worker(3).kill)}


def main(repeats: int) -> None:
    compare(medians(start_and_restart, ("ours", "torchrun"), repeats))
