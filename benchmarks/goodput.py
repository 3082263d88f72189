"""The share of three minutes that goes into steps that are kept, with a worker killed every 15 s."""

import contextlib
import math
import statistics
import time

import psutil

from .harness import Event, Job

DURATION, KILL_INTERVAL = 180, 15
CONFIG = {"nproc_per_node": 4, "max_restarts": 100}
MODELS = {"the tiny model": {}, "24 MiB of state": {"width": 1024, "batch": 512}}


def disturbed_steps(job: Job, victim: int) -> list[Event]:
    """Rank 0's, from the first on."""
    job.start()
    began = job.first_step(rank=victim)["time"]
    for due in range(KILL_INTERVAL // 2, DURATION, KILL_INTERVAL):
        time.sleep(max(0, began + due - time.time()))
        with contextlib.suppress(psutil.NoSuchProcess):  # One that has yet to take a step is spared.
            job.worker(victim).kill()
    time.sleep(began + DURATION - time.time())
    return [e for e in job.read() if "step" in e and e["rank"] == 0 and began < e["time"] < began + DURATION]


def goodput(side: str, model: dict[str, int], save_every: int) -> float:
    with Job(side, CONFIG, save_every=save_every, **model) as job:
        steps = disturbed_steps(job, victim=3)
    # A step counts once. A worker's first also waits for the others to start, so it counts as a usual one.
    usual = statistics.median(event["took"] for event in steps)
    kept = {event["step"]: usual if event["first"] else event["took"] for event in steps}
    restarts = sum(event["first"] and event["step"] > 0 for event in steps)
    share = sum(kept.values()) / DURATION
    print(
        f"  {side}, saving every {save_every}: {share:.1%}; "
        f"{len(kept)} steps of {1000 * usual:.0f} ms, {restarts} restarts",
        flush=True,
    )
    return share


def best_interval(side: str, model: dict[str, int]) -> int:
    """Young's formula, from what a step and a save take here."""
    with Job(side, CONFIG, calls=[30], save_every=1, **model) as job:
        job.start().wait(120)
        step, save = (statistics.median(e["took"] for e in job.read() if kind in e) for kind in ("step", "saved"))
    return max(1, round(math.sqrt(2 * save * KILL_INTERVAL) / step))


def main(repeats: int) -> None:
    for name, model in MODELS.items():
        print(name)
        shares = [goodput("ours", model, best_interval("ours", model)) for _ in range(repeats)]
        print(f"  ours, the median: {statistics.median(shares):.1%}")
        goodput("incumbent", model, best_interval("incumbent", model))
        goodput("ours", model, save_every=1)
