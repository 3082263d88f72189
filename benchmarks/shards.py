"""Four pods with 1 GiB of shards, on links of limited speed, beside the first release. It needs root and git."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from .harness import medians
from .sharded_workload import NODES, SHARE, hold_shards

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/support"))

from network import Bridge  # noqa: E402
from programs import marked_processes  # noqa: E402
from servers import Minio, wait_for  # noqa: E402
from testbed import Job  # noqa: E402

FIRST_RELEASE, MEGABITS, SAVES = "211a14d", 500, 24
ONE_SHARE = 8 * SHARE / (MEGABITS * 1e6)
"""Seconds, at the link's full speed."""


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

    def outrun_the_network(self, first: int) -> tuple[float, float]:
        """Gives a save's time over a copy's, and the most memory of any pod over its share."""
        saves, peak = [], 0
        for step in range(first, first + SAVES):
            saves += self.save(step)
            peak = max(peak, self._memory())
            time.sleep(0.5)
        save, copy = (statistics.median(each[name] for each in saves) for name in ("save", "copy"))
        return save / copy, peak / SHARE

    def _memory(self) -> int:
        """The most that any pod has in checkpoint buffers."""
        sizes: list[dict[int, int]] = []
        for pod in self.job.pods.values():
            sizes.append({})
            for fd in (fd for p in marked_processes(pod.mark) for fd in Path(f"/proc/{p.pid}/fd").glob("*")):
                with contextlib.suppress(OSError):
                    if "flyte-elastic-checkpoint" in os.readlink(fd):
                        sizes[-1][fd.stat().st_ino] = fd.stat().st_size
        return max(sum(each.values()) for each in sizes)


@contextlib.contextmanager
def attempts(side: str) -> Iterator[tuple]:
    with contextlib.ExitStack() as stack:
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = stack.enter_context(contextlib.closing(Bridge(top)))
        minio = stack.enter_context(Minio(top, network.address))
        bucket, os.environ["PYTHONPATH"] = minio.new_bucket(), f"{top}:{ROOT}"
        if side != "ours":
            archive = subprocess.check_output(["git", "archive", side, "flytekitplugins_elastic"], cwd=ROOT)
            subprocess.run(["tar", "x", "-C", top], input=archive, check=True)

        @contextlib.contextmanager
        def attempt(number: int, pods: int) -> Iterator[Run]:
            (folder := top / str(number)).mkdir()
            (folder / "events").touch()
            paths = {"checkpointOutputPrefix": f"{bucket}/{number}", "prevCheckpointPrefix": f"{bucket}/{number - 1}"}
            env = minio.flyte_env | {"FLYTE_ELASTIC_UPLOAD_INTERVAL": "0.1" if number == 1 else "1000"}
            job = Job.of_task(
                hold_shards, {"folder": str(folder)}, folder, network, env | {"OMP_NUM_THREADS": "1"}, paths
            )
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


def measure(side: str) -> dict[str, float]:
    with attempts(side) as (attempt, is_stored):
        with attempt(1, NODES) as run:
            saved = max(event["time"] for event in run.save(0))
            while not is_stored():
                time.sleep(0.2)
            results = {"upload": time.time() - saved}
            if side == "ours":  # Uploads follow each other without a pause here.
                results["save in an upload"], results["memory"] = run.outrun_the_network(first=1)
        with attempt(2, NODES + (side == "ours")) as run:
            results["resume"] = run.when("loaded") - run.when("loading")
            if side == "ours":
                run.job.pods[NODES].wait_for_line("standing by")
                step = run.events("loaded")[0]["step"] + SAVES
                results["save"], memory = run.outrun_the_network(first=step - SAVES + 1)
                results["memory"] = max(memory, results["memory"])
                for name, victim in (("restart", worker_of(run, 1)), ("pod", run.job.pods[1])):
                    run.save(step := step + 1)
                    time.sleep(3 * ONE_SHARE)  # The copy under way ends, and then this step's.
                    began = time.time()
                    victim.kill()
                    results[name] = run.when("loaded", began, step=step) - began
        return results


def main(repeats: int) -> None:
    results = medians(measure, ("ours", FIRST_RELEASE), repeats)
    ours = {name: sides["ours"] for name, sides in results.items()}
    for name in ("upload", "resume"):
        before = results[name][FIRST_RELEASE]
        print(f"{name:<8}{ours[name]:.2f} s, and {before:.2f} s at {FIRST_RELEASE}: {before / ours[name]:.1f}x")
    least = ONE_SHARE + ours["restart"]
    print(
        f"a killed pod, to the loaded step: {ours['pod']:.2f} s = {ours['pod'] / least:.2f}x the sum of one share "
        f"over the link ({ONE_SHARE:.2f} s) and a restart ({ours['restart']:.2f} s)\n"
        f"save    {ours['save']:.2f}x a copy into reused memory, and {ours['save in an upload']:.2f}x in an upload\n"
        f"memory  {ours['memory']:.2f}x a node's share"
    )
