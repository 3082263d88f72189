"""Three agents of one worker each, of which the job needs two."""

import contextlib
import signal
import time
from functools import partial

from tests.support.servers import unused_port

from .etcd import etcd_endpoints
from .harness import Job, compare, medians, signal_all, tree


def faults(side: str) -> dict[str, float]:
    launcher = "incumbent" if side == "incumbent" else "ours"
    with contextlib.ExitStack() as stack:
        env = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": f"127.0.0.1:{unused_port()}"}
        if side == "ours on etcd":
            env |= {"PET_RDZV_BACKEND": "etcd-v3", "PET_RDZV_ENDPOINT": stack.enter_context(etcd_endpoints())}
        job = stack.enter_context(Job(launcher, {"nnodes": "2:3", "max_restarts": 10}, pause=0.01))
        first = job.start(**env)
        while not first.net_connections():  # So that it is the one that hosts the store, or leads.
            time.sleep(0.1)
        job.start(**env)
        last = job.start(**env)
        for rank in range(3):
            job.first_step(rank=rank, size=3)

        def rejoin():
            began, agent = time.time(), job.start(**env)
            resumed = job.first_step(began, size=3)["time"]
            return agent, resumed - max(e["time"] for e in job.events if e.get("size") == 2 and e["time"] < resumed)

        (worker,) = (job.worker(rank) for rank in range(3) if job.worker(rank) in tree(last))
        results = {"worker killed on another node": job.recovery(worker.kill, size=3)}
        results["pod killed"] = job.recovery(partial(signal_all, tree(last), signal.SIGKILL), size=2)
        last, results["pod joins: the pause in training"] = rejoin()
        if launcher == "ours":
            results["pod gets SIGTERM"] = job.recovery(last.terminate, size=2)
            last, _ = rejoin()
            results["pod freezes"] = job.recovery(partial(signal_all, tree(last), signal.SIGSTOP), size=2)
        if side == "ours on etcd":
            rejoin()
            results["the leading pod is killed"] = job.recovery(
                partial(signal_all, tree(first), signal.SIGKILL), size=2
            )
        return results


def main(repeats: int) -> None:
    compare(medians(faults, ("ours", "ours on etcd", "incumbent"), repeats))
