"""What a killed worker costs a job that loads a pretrained model and tokenises a data set, beside torchrun."""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from .harness import Event, Job

WORKLOAD, MODEL = str(Path(__file__).with_name("real_workload.py")), "distilbert/distilgpt2"
TEXTS, WORDS = 4000, 150
UNDER_WAY, BETWEEN_KILLS = 30, (8, 12)
"""Seconds. A kill comes at a random moment, since what is done again depends on the time since the last save."""


def write_texts(path: Path) -> None:
    chance, words = random.Random(0), (Path(__file__).parents[1] / "LICENSE").read_text().split()
    path.write_text("".join(" ".join(chance.choices(words, k=WORDS)) + "\n" for _ in range(TEXTS)))


@contextlib.contextmanager
def model_and_texts() -> Iterator[dict[str, str]]:
    """The workload's settings."""
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        write_texts(texts := Path(folder, "texts.txt"))
        yield {"workload": WORKLOAD, "model": model, "texts": str(texts)}


def steps_of(job: Job) -> list[Event]:
    return [event for event in job.read() if event["rank"] == 0]


def kill_a_worker(job: Job, resumes: bool) -> tuple[float, int]:
    """Seconds until the job finishes a step that it had not finished before, and the steps that are done again.

    A side that does not resume is timed only to its first step.
    """
    began = time.time()
    job.worker(1).kill()
    return cost_of_a_fault(job, began) if resumes else (job.first_step(began)["time"] - began, 0)


def cost_of_a_fault(job: Job, began: float) -> tuple[float, int]:
    first = job.first_step(began)
    reached = max(event["step"] for event in steps_of(job) if event["time"] < first["time"])
    new = job.wait_for(lambda event: event["rank"] == 0 and event["step"] > reached, began)
    return new["time"] - began, new["step"] - first["step"]


def measure(launcher: str, kills: int, **settings: str) -> float:
    """Gives the median cost of a kill."""
    with Job(launcher, {"nproc_per_node": 2, "max_restarts": 100}, **settings) as job:
        began = time.time()
        job.start(HF_HUB_OFFLINE="1")
        start = job.first_step()["time"] - began
        time.sleep(UNDER_WAY if launcher == "ours" else 0)
        faults, gaps = [], []
        for _ in range(kills):
            since = time.time()
            time.sleep(random.uniform(*BETWEEN_KILLS) if launcher == "ours" else 3)
            times = [event["time"] for event in steps_of(job) if event["time"] > since]
            gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
            faults.append(kill_a_worker(job, resumes=launcher == "ours"))
    costs, again = zip(*faults, strict=True)
    print(
        f"{launcher}: a kill costs {statistics.median(costs):.2f} s, from {min(costs):.2f} to {max(costs):.2f}; "
        + (f"steps done again: {', '.join(map(str, again))}; " if launcher == "ours" else "it starts from nothing; ")
        + f"{start:.1f} s to the first step; a step between kills takes {1000 * statistics.mean(gaps):.0f} ms",
        flush=True,
    )
    return statistics.median(costs)


def main(repeats: int) -> None:
    with model_and_texts() as settings:
        ours, peer = (measure(side, repeats, **settings) for side in ("ours", "torchrun"))
    print(f"ratio {peer / ours:.1f}x")
