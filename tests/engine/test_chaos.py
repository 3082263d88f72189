"""Seeded random faults against four pods. `make chaos` runs 125 in each of eight jobs, and CHAOS_SEED picks others."""

import contextlib
import json
import os
import random
import re
import signal

import psutil
import pytest
from learner import learn, steps_taken
from programs import is_standby, marked_processes
from servers import Etcd, wait_for
from testbed import Job

from flytekitplugins_elastic import Elastic

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 7)), int(os.environ.get("CHAOS_SEED", 0))
STEPS_BETWEEN = 6
READY = "the standby workers take"


def workers_of(pod, standing_by):
    """The oldest come first, since a standby that has just started still looks like a worker."""
    for process in sorted(marked_processes(pod.mark), key=psutil.Process.create_time):
        with contextlib.suppress(psutil.Error, OSError):
            # A worker leads a process group, but not its session.
            is_worker = os.getpgid(process.pid) == process.pid != os.getsid(process.pid)
            if is_worker and is_standby(process) == standing_by:
                yield process


def kill_worker(job, pod, standing_by=False):
    def try_to():
        for process in workers_of(pod, standing_by):
            with contextlib.suppress(psutil.Error):
                process.kill()
                return True
        return False

    wait_for(try_to, "a worker")


def kill_worker_and_its_standby(job, pod):
    kill_worker(job, pod, standing_by=True)
    kill_worker(job, pod)


def kill_pod(job, pod):
    pod.kill()


def evict_pod(job, pod):
    pod.terminate()


def freeze_pod(job, pod):
    with noticed(job):
        pod.signal_all(signal.SIGSTOP)
    pod.signal_all(signal.SIGCONT)


def cut_link(job, pod):
    with noticed(job):
        job.network.set_link(pod.name, up=False)
    job.network.set_link(pod.name, up=True)


@contextlib.contextmanager
def noticed(job):
    def mentions():
        return sum(pod.output.count("is gone") for pod in job.all_pods)

    before = mentions()
    yield
    wait_for(lambda: mentions() > before, job.logs)


def started_rounds(job):
    return max(int(number) for pod in job.all_pods for number in ["0", *re.findall(r"round (\d+) starts", pod.output)])


def have_standbys(job):
    """Whether every pod's are ready, in the round that is under way."""
    return all(READY in pod.output.rpartition(f"round {started_rounds(job)} starts:")[2] for pod in job.pods.values())


JOBS = [("c10d", "DDP"), ("etcd-v3", "FSDP2"), ("c10d", "FSDP2"), ("etcd-v3", "DDP")]
JOBS = [(*job, standby) for standby in ("", "standby") for job in JOBS]


@pytest.mark.parametrize(
    ("backend", "model", "standby"),
    JOBS if "CHAOS_FAULTS" in os.environ else [JOBS[1], pytest.param(*JOBS[6], marks=pytest.mark.long)],
)
def test_the_output_is_right_and_nothing_is_left(tmp_path, network, backend, model, standby):
    chance, steps = random.Random(SEED), STEPS_BETWEEN * (FAULTS + 1)
    inputs = {"steps": steps, "sharded": model == "FSDP2", "dropout": 0.2, "pause": 0.05}
    (tmp_path / "calm").mkdir()
    expected = learn.with_config(Elastic(nproc_per_node=4))(folder=str(tmp_path / "calm"), **inputs)
    kinds = [(kill, in_a_save) for kill in (kill_worker, kill_pod) for in_a_save in (False, True)]
    kinds += [(fault, False) for fault in (evict_pod, freeze_pod, cut_link)][
        : 2 if network.address == "127.0.0.1" else 3
    ]
    kinds = [(kill_worker_and_its_standby, False), (kill_worker, False)] * bool(standby) + kinds
    faults = [kinds[index % len(kinds)] for index in range(FAULTS)]
    chance.shuffle(faults)
    for step in range(STEPS_BETWEEN, steps, STEPS_BETWEEN):
        (tmp_path / f"hold-{step}").touch()  # Only so that the job cannot outrun its faults.
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(Etcd(tmp_path, 3, network.address)).endpoints if backend == "etcd-v3" else None
        config = Elastic(
            4,
            max_restarts=FAULTS,
            rdzv_configs={"keep_alive_interval": 1},
            rdzv_backend=backend,
            rdzv_endpoint=endpoint,
            standby=bool(standby),
        )
        inputs, env = {"folder": str(tmp_path), **inputs}, {"FLYTE_ELASTIC_UPLOAD_INTERVAL": "0.2"}
        job = Job.of_task(learn.with_config(config), inputs, tmp_path / "job", network, env)
        stack.enter_context(job).restarts_pods = True
        plan = [(index * STEPS_BETWEEN + chance.randrange(1, 5), chance.randrange(4)) for index in range(FAULTS)]
        for (_, in_a_save), (due, number) in zip(faults, plan, strict=True):
            if in_a_save:
                (tmp_path / f"save-{due}-{number}-stall").touch()
        job.start()
        for index, ((fault, in_a_save), (due, number)) in enumerate(zip(faults, plan, strict=True)):
            stall = tmp_path / f"save-{due}-{number}-stall"
            wait_for(lambda due=due, stall=stall: (due, 4) in steps_taken(tmp_path) and not stall.exists(), job.logs)
            # The other faults find standbys at any point of their set-up.
            if standby and not in_a_save and fault in (kill_worker, kill_worker_and_its_standby):
                wait_for(lambda: have_standbys(job), job.logs)
            pod, rounds = job.pods[number], started_rounds(job)
            print(f"fault {index + 1} of {FAULTS}: {fault.__name__} at {pod.name}" + ", in a save" * in_a_save)
            fault(job, pod)
            if fault not in (freeze_pod, cut_link):  # A leader that is back in time costs no round.
                wait_for(lambda rounds=rounds: started_rounds(job) > rounds, job.logs)
            (tmp_path / f"hold-{(index + 1) * STEPS_BETWEEN}").unlink()
        assert json.loads(job.finish().text) == json.loads(expected)
        assert ("starts from standby workers" in "".join(pod.output for pod in job.all_pods)) == bool(standby)
