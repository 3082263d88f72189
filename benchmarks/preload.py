"""The restart of a job that imports transformers."""

from .harness import Job, compare, medians

PRELOADS = {"no preload": [], "transformers": ["transformers"], "transformers.trainer": ["transformers.trainer"]}


def worker_killed(side: str) -> dict[str, float]:
    config = {"nproc_per_node": 2, "max_restarts": 1, "preload": PRELOADS[side]}
    with Job("ours", config, pause=0.01, uses_transformers=True) as job:
        job.start()
        job.first_step(rank=1)
        return {"worker killed, to the next step": job.recovery(job.worker(1).kill)}


def main(repeats: int) -> None:
    compare(medians(worker_killed, PRELOADS, repeats))
