"""The steps that a kill costs a LoRA job under each library, and what saving all of distilgpt2 at every step adds."""

import itertools
import random
import statistics
import time

from .harness import FOREVER, Job, medians
from .real import kill_a_worker, model_and_texts, steps_of

LIBRARIES = ("transformers", "lightning", "accelerate")
WARM_UP, STEPS = 12, 25


def with_lora(library: str, kills: int, settings: dict[str, str]) -> None:
    with Job("ours", {"nproc_per_node": 2, "max_restarts": 100}, library=library, trains="lora", **settings) as job:
        job.start(HF_HUB_OFFLINE="1")
        job.wait_for(lambda event: event["step"] > 2 * WARM_UP)
        again = []
        for _ in range(kills):
            time.sleep(random.uniform(2, 4))
            again.append(kill_a_worker(job, resumes=True)[1])
    print(f"LoRA under {library}: steps done again: {', '.join(map(str, again))}", flush=True)


def step_time(side: str, settings: dict[str, str]) -> dict[str, float]:
    """Of one worker with one thread, which leaves a core for the copy."""
    every = 1 if side == "saving" else FOREVER
    with Job("ours", {"nproc_per_node": 1}, trains="all", every=every, **settings) as job:
        job.start(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
        job.wait_for(lambda event: event["step"] >= WARM_UP + STEPS)
        times = [event["time"] for event in steps_of(job) if event["step"] >= WARM_UP]
    return {"step": statistics.mean(later - earlier for earlier, later in itertools.pairwise(times))}


def main(repeats: int) -> None:
    with model_and_texts() as settings:
        for library in LIBRARIES:
            with_lora(library, repeats, settings)
        saving, plain = medians(lambda side: step_time(side, settings), ("saving", "not"), repeats)["step"].values()
    print(f"all of distilgpt2: a step takes {plain:.3f} s, and {saving:.3f} s with a save: {saving / plain - 1:+.1%}")
