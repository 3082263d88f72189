"""Starts the workload, follows its events, and prints comparisons."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

WORKLOAD = str(Path(__file__).with_name("workload.py"))
COMMANDS = {"torchrun": ["torchrun"], "run": ["flyte-elastic", "run"]}
FOREVER = 10**9
Event = dict[str, Any]


class Job(contextlib.ExitStack):
    """One job, of as many agents as are started."""

    def __init__(
        self, launcher: str, config: dict[str, Any], calls: Iterable[int] = (FOREVER,), **settings: Any
    ) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.settings = {
            "launcher": launcher,
            "config": config,
            "calls": list(calls),
            "folder": str(self.folder),
            **settings,
        }
        self.events: list[Event] = []
        self._log = self.enter_context(open(self.folder / "log", "w+"))  # noqa: SIM115
        self._events = self.enter_context(open(self.folder / "events", "a+"))  # noqa: SIM115
        self._partial_line = ""

    def start(self, **env: str) -> psutil.Popen:
        env = {**os.environ, **env, "BENCH": json.dumps(self.settings)}
        command = [sys.executable, self.settings.get("workload", WORKLOAD)]
        if self.settings["launcher"] in ("incumbent", "torchrun"):
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Their restarts work only with this.
        if launcher := COMMANDS.get(self.settings["launcher"]):
            options = [f"--{name}={value}" for name, value in self.settings["config"].items()]
            meeting = "--rdzv-backend=c10d" if "PET_RDZV_ENDPOINT" in env else "--standalone"
            program = str(Path(sys.executable).with_name(launcher[0]))
            command[1:1] = [program, *launcher[1:], meeting, "--local-addr=127.0.0.1", *options]
        agent = psutil.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)
        self.callback(kill_tree, agent)
        return agent

    def start_three(self, **env: str) -> list[psutil.Popen]:
        """The first of them hosts the store, or leads. It returns once all are training."""
        pods = [self.start(**env)]
        while not pods[0].net_connections():
            time.sleep(0.1)
        pods += [self.start(**env) for _ in range(2)]
        for rank in range(3):
            self.first_step(rank=rank, size=3)
        return pods

    def read(self) -> list[Event]:
        *lines, self._partial_line = (self._partial_line + self._events.read()).split("\n")
        self.events += map(json.loads, lines)
        return self.events

    def wait_for(self, wanted: Callable[[Event], object], since: float = 0, timeout: float = 300) -> Event:
        deadline, checked = time.monotonic() + timeout, 0
        while time.monotonic() < deadline:
            for event in self.read()[checked:]:
                if event["time"] > since and wanted(event):
                    return event
            checked = len(self.events)
            time.sleep(0.05)
        raise TimeoutError((self.folder / "log").read_text()[-3000:])

    def first_step(self, since: float = 0, rank: int = 0, size: int | None = None) -> Event:
        """Of a worker that started after `since`."""
        return self.wait_for(lambda e: e.get("first") and e["rank"] == rank and size in (None, e["size"]), since)

    def recovery(self, fault: Callable[[], object], size: int | None = None) -> float:
        """Seconds from a fault to the end of the restarted job's first step."""
        time.sleep(1)  # So that the last start has died down.
        began = time.time()
        fault()
        return float(self.first_step(began, size=size)["time"] - began)

    def worker(self, rank: int) -> psutil.Process:
        return psutil.Process(next(e["pid"] for e in reversed(self.read()) if e.get("first") and e["rank"] == rank))


def tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_tree(root: psutil.Popen) -> None:
    signal_all(tree(root), signal.SIGKILL)
    root.wait()


def medians(
    measure: Callable[[str], dict[str, float]], sides: Iterable[str], repeats: int
) -> dict[str, dict[str, float]]:
    """Takes turns between the sides, so that a drift of the machine falls on all alike."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for side in list(sides) * repeats:
        for name, value in measure(side).items():
            samples[name][side].append(value)
    return {name: {side: statistics.median(values) for side, values in by.items()} for name, by in samples.items()}


def compare(results: dict[str, dict[str, float]], unit: str = "s", target: float | None = None) -> None:
    for name, sides in results.items():
        figures = "  ".join(f"{side} {value:.4g} {unit}" for side, value in sides.items())
        peer = sides.get("incumbent") or sides.get("torchrun")
        ratio = f"  ratio {peer / sides['ours']:.1f}x" if peer and "ours" in sides else ""
        print(f"{name:<44}{figures}{ratio}" + (f", against a target of {target}x" if target else ""), flush=True)
