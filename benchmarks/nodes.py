"""Three agents of one worker each, of which the job needs two."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from tests.support.servers import Minio, unused_port

from .etcd import etcd_endpoints
from .harness import Job, compare, medians, signal_all, tree


@contextlib.contextmanager
def three_pods(side: str) -> Iterator[tuple[Job, Callable[[], psutil.Popen], list[psutil.Popen]]]:
    """The first of them hosts the store, or leads."""
    with contextlib.ExitStack() as stack:
        env = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": f"127.0.0.1:{unused_port()}"}
        if side == "ours":  # As on a cluster, the nodes share a blob store.
            minio = stack.enter_context(Minio(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
            env |= minio.flyte_env | {"FLYTE_ELASTIC_SHARED_FOLDER": minio.new_bucket()}
        elif side == "ours on etcd":
            env |= {"PET_RDZV_BACKEND": "etcd-v3", "PET_RDZV_ENDPOINT": stack.enter_context(etcd_endpoints())}
        job = stack.enter_context(Job(side.split()[0], {"nnodes": "2:3", "max_restarts": 10}, pause=0.01))
        pods = job.start_three(**env)
        yield job, partial(job.start, **env), pods


def lose(job: Job, pod: psutil.Popen, number: int) -> float:
    return job.recovery(partial(signal_all, tree(pod), number), size=2)


def faults(side: str) -> dict[str, float]:
    with three_pods(side) as (job, start, (first, _, last)):

        def rejoin() -> tuple[psutil.Popen, float]:
            began, agent = time.time(), start()
            resumed = job.first_step(began, size=3)["time"]
            return agent, resumed - max(e["time"] for e in job.events if e.get("size") == 2 and e["time"] < resumed)

        (worker,) = (job.worker(rank) for rank in range(3) if job.worker(rank) in tree(last))
        results = {"worker killed on another node": job.recovery(worker.kill, size=3)}
        results["pod killed"] = lose(job, last, signal.SIGKILL)
        last, results["pod joins: the pause in training"] = rejoin()
        if side == "incumbent":
            return results
        results["pod gets SIGTERM"] = job.recovery(last.terminate, size=2)
        last, _ = rejoin()
        results["pod freezes"] = lose(job, last, signal.SIGSTOP)
        rejoin()
        results["the leading pod is killed"] = lose(job, first, signal.SIGKILL)
    with three_pods(side) as (job, _, (first, *_)):
        return results | {"the leading pod freezes": lose(job, first, signal.SIGSTOP)}


def main(repeats: int) -> None:
    compare(medians(faults, ("ours", "ours on etcd", "incumbent"), repeats))
