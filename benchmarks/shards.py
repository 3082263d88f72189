"""Four pods with 1 GiB of shards, on links of limited speed, beside a raw socket on the same links. It needs root."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from .sharded_workload import NODES, SHARE, hold_shards

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from network import Bridge  # noqa: E402
from programs import marked_processes  # noqa: E402
from servers import Minio, wait_for  # noqa: E402
from testbed import Job, Pod  # noqa: E402

MEGABITS, SAVES = 500, 24
BUFFER = "flyte-elastic-checkpoint"
SEND_A_SHARE = "import socket, sys; socket.create_connection(sys.argv[1:3]).sendall(bytes(int(sys.argv[3])))"


class Run:
    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self._folder = job, folder

    def events(self, kind: str, since: float = 0, **fields: object) -> list[dict]:
        """Waits for one from each rank."""

        def read() -> list[dict] | None:
            assert not self.job.has_ended, self.job.logs()
            events = map(json.loads, (self._folder / "events").read_text().split("\n")[:-1])
            found = [e for e in events if e["kind"] == kind and e["time"] > since and fields.items() <= e.items()]
            return found if len(found) >= NODES else None

        return wait_for(read, self.job.logs, timeout=300)

    def when(self, kind: str, since: float = 0, **fields: object) -> float:
        return max(event["time"] for event in self.events(kind, since, **fields))

    def save(self, step: int) -> list[dict]:
        (self._folder / f"save-{step}").touch()
        return self.events("saved", step=step)

    def outrun_the_network(self, first: int, count: int = SAVES) -> tuple[float, float]:
        """Gives the median save's time over a copy's, and the longest save's seconds."""
        saves = []
        for step in range(first, first + count):
            saves += self.save(step)
            time.sleep(0.5)
        save, copy = (statistics.median(each[name] for each in saves) for name in ("save", "copy"))
        return save / copy, max(each["save"] for each in saves)

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[list[float]]:
        """Gives samples of the most that any pod has in checkpoint buffers, in shares."""
        samples, is_over = [], threading.Event()

        def watch() -> None:
            while not is_over.wait(0.2):
                samples.append(max(map(checkpoint_memory, list(self.job.pods.values()))) / SHARE)

        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(watch)
            try:
                yield samples
            finally:
                is_over.set()
        watcher.result()


def checkpoint_memory(pod: Pod) -> int:
    """A buffer that the agent has closed counts for as long as a worker has it mapped."""
    sizes: dict[int, int] = {}
    for process in marked_processes(pod.mark):
        with contextlib.suppress(OSError):
            for fd in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if BUFFER in os.readlink(fd):
                        sizes[fd.stat().st_ino] = fd.stat().st_size
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if BUFFER in line:
                    addresses, _, _, _, inode, *_ = line.split()
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    sizes[int(inode)] = max(end - start, sizes.get(int(inode), 0))
    return sum(sizes.values())


@contextlib.contextmanager
def attempts() -> Iterator[tuple]:
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(contextlib.closing(Bridge(top)))
        minio = stack.enter_context(Minio(top, network.address))
        bucket, os.environ["PYTHONPATH"] = minio.new_bucket(), str(ROOT)

        @contextlib.contextmanager
        def attempt(number: int, pods: int) -> Iterator[Run]:
            (folder := top / str(number)).mkdir()
            (folder / "events").touch()
            paths = {"checkpointOutputPrefix": f"{bucket}/{number}", "prevCheckpointPrefix": f"{bucket}/{number - 1}"}
            env = minio.flyte_env | {"FLYTE_ELASTIC_UPLOAD_INTERVAL": "0.1" if number == 1 else "1000"}
            env |= {"OMP_NUM_THREADS": "1", "FLYTE_ELASTIC_LOG_LEVEL": "DEBUG"}
            job = Job.of_task(hold_shards, {"folder": str(folder)}, folder, network, env, paths)
            with contextlib.redirect_stdout(None), job:
                for pod in range(pods):
                    job.start(pod)
                    network.limit_speed(job.pods[pod].name, MEGABITS)
                    if pod == NODES - 1:
                        Run(job, folder).events("loaded")
                yield Run(job, folder)

        def is_stored() -> bool:
            listing = minio.client().list_objects_v2(Bucket=bucket.removeprefix("s3://"))
            return any(each["Key"].endswith("manifest.json") for each in listing.get("Contents", ()))

        yield attempt, is_stored


def worker_of(run: Run, pod: int) -> psutil.Process:
    processes = marked_processes(run.job.pods[pod].mark)
    return next(p for p in processes if os.getpgid(p.pid) == p.pid != os.getsid(p.pid))


def raw_socket() -> float:
    """Seconds in which all pods send a share at once, each over a plain connection."""

    def receive(_: int) -> tuple[float, float]:
        with server.accept()[0] as connection:
            buffer, received = bytearray(1 << 20), len(connection.recv(1))
            began = time.time()
            while count := connection.recv_into(buffer):
                received += count
        assert received == SHARE
        return began, time.time()

    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(contextlib.closing(Bridge(top)))
        server = stack.enter_context(socket.create_server((network.address, 0)))
        server.settimeout(60)
        send = [sys.executable, "-c", SEND_A_SHARE, *map(str, (*server.getsockname(), SHARE))]
        for name in map(str, range(NODES)):
            inside = network.attach(name, True, top)
            network.limit_speed(name, MEGABITS)
            stack.enter_context(subprocess.Popen([*inside, *send]))
        with ThreadPoolExecutor(NODES) as pool:
            return max(ended - began for began, ended in pool.map(receive, range(NODES)))


def measure() -> dict[str, float]:
    results = {"raw": raw_socket()}
    with attempts() as (attempt, is_stored):
        with attempt(1, NODES) as run, run.watching_memory() as in_uploads:
            saved = max(event["time"] for event in run.save(0))
            while not is_stored():
                time.sleep(0.2)
            results["upload"] = time.time() - saved
            # Uploads follow each other without a pause here.
            results["save in an upload"], _ = run.outrun_the_network(first=1)
        with attempt(2, NODES + 1) as run:
            results["resume"] = run.when("loaded") - run.when("loading")
            run.job.pods[NODES].wait_for_line("standing by")
            step = run.events("loaded")[0]["step"] + SAVES
            with run.watching_memory() as in_copies:
                results["save"], results["longest save"] = run.outrun_the_network(first=step - SAVES + 1)
                run.job.pods[0].wait_for_line(f"step {step} is on two nodes")
            for name, victim in (("restart", worker_of(run, 1)), ("pod", run.job.pods[1])):
                run.save(step := step + 1)
                run.job.pods[0].wait_for_line(f"step {step} is on two nodes")
                began = time.time()
                victim.kill()
                results[name] = run.when("loaded", began, step=step) - began
            with run.watching_memory() as after_a_loss:
                run.outrun_the_network(first=step + 1, count=4)
        results["memory"] = max(in_uploads + in_copies + after_a_loss)
    return results


def main(repeats: int) -> None:
    runs = [measure() for _ in range(repeats)]
    ours = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    raw, restart = ours["raw"], ours["restart"]
    print(
        f"a share over a raw socket: {raw:.2f} s\n"
        f"upload  {ours['upload']:.2f} s = {ours['upload'] / raw:.2f}x that, with the copy to a peer\n"
        f"resume  {ours['resume']:.2f} s = {ours['resume'] / raw:.2f}x that\n"
        f"a killed pod, to the loaded step: {ours['pod']:.2f} s = {ours['pod'] / (raw + restart):.2f}x the sum of that "
        f"and a restart ({restart:.2f} s)\n"
        f"save    {ours['save']:.2f}x a copy into reused memory, and {ours['save in an upload']:.2f}x in an upload\n"
        f"the longest save, which waits for a copy: {ours['longest save']:.2f} s\n"
        f"memory  {ours['memory']:.2f}x a node's share"
    )
