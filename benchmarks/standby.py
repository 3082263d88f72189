"""The real job with `standby=True`, beside torchrun. `python -m benchmarks standby:CASE` measures one case."""

import functools
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from tests.support.servers import unused_port

from .harness import Job, tree
from .real import cost_of_a_fault, kill_a_worker, model_and_texts, steps_of

WINDOW = 10
"""Seconds of steps that make one sample of a step's time."""
OFFLINE = {"HF_HUB_OFFLINE": "1"}
_READY = re.compile(r"the standby workers take (.*)")
_NEW_PLAN = re.compile(r"round \d+ starts|standby workers start for")
_ROUND = re.compile(r"round \d+ starts (from|without) standby workers.*")


def log_of(job: Job) -> str:
    return (job.folder / "log").read_text(errors="replace")


def wait_for_standbys(job: Job, timeout: float = 200) -> str:
    """Those of the present round. It gives what they take, and where they have paused."""
    deadline = time.monotonic() + timeout
    while not (ready := _READY.search(_NEW_PLAN.split(log_of(job))[-1])):
        if time.monotonic() > deadline:
            raise TimeoutError(log_of(job)[-3000:])
        time.sleep(0.2)
    return ready[1]


def require_promotions(job: Job) -> None:
    """Or the figure would be that of an ordinary restart."""
    if fallbacks := [line[0] for line in _ROUND.finditer(log_of(job)) if line[1] == "without"]:
        print(f"  NOT FROM STANDBYS: {'; '.join(fallbacks)}", flush=True)


def kill(job: Job) -> float:
    return kill_a_worker(job, resumes=True)[0]


def make_raise(job: Job) -> float:
    asked = time.time()
    (job.folder / "raise").touch()
    return cost_of_a_fault(job, job.wait_for(lambda event: event.get("raises"), asked)["time"])[0]


@functools.cache
def torchruns_restart(kills: int = 2, **settings: Any) -> float:
    with Job("torchrun", {"nproc_per_node": 2, "max_restarts": kills}, **settings) as job:
        job.start(**OFFLINE, TMPDIR=str(job.folder))
        costs, since = [], 0.0
        for _ in range(kills):
            job.first_step(since, rank=1)
            time.sleep(1)
            since = time.time()
            costs.append(kill_a_worker(job, resumes=False)[0])
    return statistics.median(costs)


def faults(name: str, target: int, kinds: Sequence[Callable[[Job], float]], repeats: int, **settings: Any) -> None:
    costs: dict[str, list[float]] = {kind.__name__: [] for kind in kinds}
    with Job("ours", {"nproc_per_node": 2, "max_restarts": 100, "standby": True}, **settings) as job:
        job.start(**OFFLINE, TMPDIR=str(job.folder))  # Without its cache, `datasets` writes there.
        for kind in list(kinds) * repeats:
            ready = wait_for_standbys(job)
            time.sleep(random.uniform(1, 2))  # So that the fault comes anywhere in a step.
            costs[kind.__name__].append(kind(job))
        require_promotions(job)
    settings.pop("has_full_gpu", None)
    peer = torchruns_restart(**settings)
    for kind, seconds in costs.items():
        ours, spread = statistics.median(seconds), f"from {min(seconds):.2f} to {max(seconds):.2f}"
        figures = f"{ours:.2f} s, {spread}; torchrun {peer:.1f} s; ratio {peer / ours:.1f}x"
        print(f"{name}, {kind.removeprefix('make_')}: {figures}, against a target of {target}x", flush=True)
    print(f"  the standbys take {ready}", flush=True)


def step_seconds(job: Job, seconds: float) -> float:
    since = time.time()
    time.sleep(seconds)
    times = [event["time"] for event in steps_of(job) if event["time"] > since]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def steps(**settings: Any) -> None:
    """The last round has no restart left, and so no standbys. Its workers were standbys themselves."""
    with Job("ours", {"nproc_per_node": 2, "max_restarts": 2, "standby": True}, **settings) as job:
        agent = job.start(**OFFLINE)

        def others_seconds() -> float:
            trainers = job.worker(0), job.worker(1)
            return sum(sum(each.cpu_times()[:2]) for each in tree(agent) if each not in trainers)

        for round_, name in enumerate(("new workers, standbys wait", "promoted, standbys wait", "promoted, none wait")):
            wait_for_standbys(job) if round_ < 2 else time.sleep(3)
            before, step = others_seconds(), step_seconds(job, WINDOW)
            share = (others_seconds() - before) / (WINDOW * psutil.cpu_count())
            print(f"a step, {name}: {1000 * step:.1f} ms; all other processes use {share:.2%} of the CPUs", flush=True)
            if round_ < 2:
                kill(job)
        require_promotions(job)


def pause_in_training(job: Job, since: float, size: int) -> tuple[float, float]:
    """From the last step at the other size to the first new one at this size, and the time of a step at this size."""
    first = job.first_step(since, size=size)
    last = [event for event in steps_of(job) if event["time"] < first["time"]][-1]
    new = job.wait_for(lambda event: event["rank"] == 0 and event["step"] > last["step"], last["time"])
    wait_for_standbys(job)
    return new["time"] - last["time"], step_seconds(job, 3)


def pods(repeats: int, **settings: Any) -> None:
    """Two pods of one worker, since two cores hold no more. The job needs one of them."""
    config = {"nnodes": "1:2", "max_restarts": 100, "standby": True, "rdzv_configs": {"last_call_timeout": 0}}
    pauses: dict[str, list[tuple[float, float]]] = {"a pod joins": [], "a pod is evicted": []}
    with Job("ours", config, **settings) as job:
        env = {"PET_NNODES": "1:2", "PET_RDZV_ENDPOINT": f"127.0.0.1:{unused_port()}", "OMP_NUM_THREADS": "1"}
        env |= OFFLINE | {"FLYTE_ELASTIC_SHARED_FOLDER": f"{job.folder}/shared", "FLYTE_ELASTIC_GRACE_SECONDS": "120"}
        job.start(**env)
        job.first_step(size=1)
        for _ in range(repeats):
            began, pod = time.time(), job.start(**env)
            pauses["a pod joins"].append(pause_in_training(job, began, size=2))
            began = time.time()
            pod.terminate()
            pauses["a pod is evicted"].append(pause_in_training(job, began, size=1))
        require_promotions(job)
    for name, samples in pauses.items():
        pause, step = map(statistics.median, zip(*samples, strict=True))
        figures = f"{pause:.2f} s between two steps, of which a step takes {step:.2f} s"
        print(f"{name}: {figures}; {pause - step:.2f} s more, against a target of 1 s", flush=True)


def main(repeats: int, case: str = "") -> None:
    fewer = max(1, repeats - 1)
    cases = {
        "fault": functools.partial(faults, "the real job", 10, (kill, make_raise), repeats),
        "uncached": functools.partial(faults, "without the data cache", 10, (kill,), fewer, is_uncached=True),
        "lightning": functools.partial(faults, "under Lightning", 10, (kill,), fewer, library="lightning"),
        "full-gpu": functools.partial(faults, "as on a full GPU", 5, (kill,), fewer, has_full_gpu=True),
        "pods": functools.partial(pods, fewer),
        "steps": steps,
    }
    if case and case not in cases:
        raise SystemExit(f"there is no case {case!r}: use one of {', '.join(cases)}")
    with model_and_texts() as settings:
        for name in [case] if case else cases:
            cases[name](**settings)
