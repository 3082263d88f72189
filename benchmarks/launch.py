"""One node: starting, restarting, memory, and the speed of training itself."""

import statistics
import time

from .harness import Job, compare, medians, tree

SIDES = ("ours", "incumbent")
FOUR = {"nproc_per_node": 4}


def whole_program(side: str) -> dict[str, float]:
    with Job(side, FOUR, calls=[1]) as job:
        began = time.time()
        assert job.start().wait(120) == 0
        return {"whole python wf.py, one step": time.time() - began}


def second_call(side: str) -> dict[str, float]:
    with Job(side, FOUR, calls=[1, 1]) as job:
        assert job.start().wait(120) == 0
        return {"a second task, call to return": job.read()[-1]["call_took"]}


def worker_killed(side: str) -> dict[str, float]:
    with Job(side, FOUR | {"max_restarts": 1}, pause=0.01) as job:
        job.start()
        job.first_step(rank=3)
        return {"worker killed, to the next step": job.recovery(job.worker(3).kill)}


def memory(side: str) -> dict[str, float]:
    with Job(side, {"nproc_per_node": 8}, pause=0.01) as job:
        agent = job.start()
        job.wait_for(lambda event: event.get("step") == 20)
        return {"total PSS, 8 workers": sum(process.memory_full_info().pss for process in tree(agent)) / 2**20}


def step_time(side: str) -> float:
    with Job(side, FOUR, calls=[600]) as job:
        assert job.start().wait(120) == 0 or side == "torchrun"  # Only torchrun's steps matter, not its exit.
        job.wait_for(lambda event: event.get("step") == 599, timeout=1)
        times = [event["time"] for event in job.read() if event.get("step", 0) >= 100]
        return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main(repeats: int) -> None:
    compare(medians(worker_killed, SIDES, repeats))
    compare(medians(whole_program, SIDES, repeats), target=2.5)
    compare(medians(second_call, SIDES, repeats))
    compare(medians(memory, SIDES, 1), "MiB")
    pairs = [(step_time("ours"), step_time("torchrun")) for _ in range(repeats)]
    for side, times in zip(("ours", "torchrun"), zip(*pairs, strict=True), strict=True):
        print(f"steady step, {side}: {statistics.median(times):.2f} ms, from {min(times):.2f} to {max(times):.2f}")
