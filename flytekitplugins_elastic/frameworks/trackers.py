"""One MLflow or W&B run across restarts, with each step once. All of this is for rank 0.

The run's id and what has been logged to it are kept with each save. A resume opens the same run, and adds what the
tracker lacks: the last few points, or all of them if the tracker wrote to a disk that was lost.
"""

from __future__ import annotations

import contextlib
import json
import numbers
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..system.log import logger
from . import generators
from .kept_files import KeptFiles
from .patches import Method, wrapped

_MLFLOW_BATCH = 1000


class TrackerHooks:
    """What a run's trackers have to do once the library has opened them, and before each save."""

    def __init__(self) -> None:
        self._when_opened: list[Callable[[], object]] = []
        self._before_a_save: list[Callable[[], object]] = []

    def opened(self) -> None:
        for action in self._when_opened:
            action()

    def keep(self) -> None:
        for action in self._before_a_save:
            action()


class _History:
    def __init__(self, kept: KeptFiles, name: str) -> None:
        self._kept, self._name = kept, name
        self._unkept: deque[Any] = deque()  # Trackers also log from threads.
        self.add = self._unkept.append

    def __iter__(self) -> Iterator[Any]:
        entries: list[Any] = json.loads(b"[%b]" % self._kept.read(self._name).rstrip(b","))
        return iter(entries)

    def keep(self) -> None:
        if entries := [self._unkept.popleft() for _ in range(len(self._unkept))]:
            self._kept.append(self._name, json.dumps(entries)[1:-1].encode() + b",")


class Mlflow:
    """The library opens its run, and then `opened` is called."""

    def __init__(self, kept: KeptFiles, stack: contextlib.ExitStack) -> None:
        import mlflow

        self._mlflow, self._notes, self._history = mlflow, kept.notes, _History(kept, "mlflow")
        self.keep = self._history.keep
        self._run: str | None = None
        self._params: set[str] = set()
        self._logged_until: dict[str, tuple[int, int]] = {}
        """The metrics that the tracker has from after the checkpoint, each with its last step and time."""
        stack.enter_context(wrapped(mlflow.MlflowClient, "create_run", self._create_run))
        stack.enter_context(wrapped(mlflow.MlflowClient, "log_batch", self._log_batch))

    def opened(self, client: Any, run_id: str) -> None:
        if self._run:
            return
        earlier, self._notes["mlflow"] = self._notes.get("mlflow"), run_id
        self._run = run_id
        if earlier is None:
            return
        if earlier != run_id and self._find(client, earlier):
            logger.info("the program has opened a new MLflow run, which gets the history of run %s", earlier)
            client.set_terminated(earlier, "KILLED")
        client.update_run(run_id, "RUNNING")
        stored = client.get_run(run_id).to_proto().data
        self._params = {param.key for param in stored.params}
        newest = {metric.key: (metric.step, metric.timestamp) for metric in stored.metrics}
        history = [self._mlflow.entities.Metric(*entry) for entry in self._history]
        missing = [each for each in history if (each.step, each.timestamp) > newest.get(each.key, (-1, 0))]
        self._run = ""  # These are in the history already.
        for start in range(0, len(missing), _MLFLOW_BATCH):
            client.log_batch(run_id, missing[start : start + _MLFLOW_BATCH])
        self._run, kept = run_id, {each.key: (each.step, each.timestamp) for each in history}
        self._logged_until = {key: last for key, last in newest.items() if last > kept.get(key, (-1, 0))}

    def _create_run(self, create: Method, client: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = self._run is None and self._find(client, self._notes.get("mlflow"))
        with generators.borrowed(generators.capture()):  # It draws a name, which only the first start would do.
            return earlier or create(client, *args, **kwargs)

    def _log_batch(
        self,
        log: Method,
        client: Any,
        run_id: str,
        metrics: Sequence[Any] = (),
        params: Sequence[Any] = (),
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._run is None:
            self.opened(client, run_id)
        if run_id == self._run:
            metrics = [each for each in metrics if self._note(each)]
            params = [each for each in params if each.key not in self._params]  # MLflow refuses to change one.
        return log(client, run_id, metrics, params, *args, **kwargs)

    def _note(self, metric: Any) -> bool:
        """Tells whether the tracker lacks it."""
        if all(metric.step > step for step, _ in self._logged_until.values()):
            self._logged_until = {}
        step, time = self._logged_until.get(metric.key, (metric.step - 1, 0))
        is_new: bool = metric.step > step
        self._history.add((metric.key, float(metric.value), metric.timestamp if is_new else time, int(metric.step)))
        return is_new

    def _find(self, client: Any, run_id: str | None) -> Any:
        try:
            run = run_id and client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None


class Wandb:
    """The library opens its run, and then `opened` is called."""

    def __init__(self, kept: KeptFiles, stack: contextlib.ExitStack) -> None:
        import wandb

        self._wandb, self._notes, self._history = wandb, kept.notes, _History(kept, "wandb")
        self.keep = self._history.keep
        self._run: Any = None
        self._logged_until: dict[str, int] = {}
        earlier = self._notes.get("wandb")
        if earlier and earlier["is_all_kept"]:  # An offline run cannot be reopened, so a new folder takes its place.
            for folder in Path(earlier["folder"]).glob("offline-run-*"):
                if (folder / f"run-{earlier['id']}.wandb").exists() and not self._is_in_use(folder):
                    shutil.rmtree(folder, ignore_errors=True)
        stack.enter_context(wrapped(wandb, "init", self._init))
        stack.enter_context(wrapped(wandb.Run, "_log", self._log))

    def opened(self, run: Any) -> None:
        if run is None or run.disabled:
            return
        earlier = self._notes.get("wandb", {})
        if run.resumed:
            self._logged_until = {key: run.summary[key] for key in dict(run.summary) if key.endswith("/global_step")}
        else:
            for row, step, commit in self._history:
                run.log(row, step=step, commit=commit)
        folder, is_all_kept = str(Path(run.dir).parents[1]), earlier.get("is_all_kept", True)
        self._run, self._notes["wandb"] = run, {"id": run.id, "folder": folder, "is_all_kept": is_all_kept}

    def _is_in_use(self, folder: Path) -> bool:
        return self._wandb.run is not None and Path(self._wandb.run.dir).parent == folder

    def _init(self, init: Method, *args: Any, **kwargs: Any) -> Any:
        if self._run is None and (earlier := self._notes.get("wandb")):
            kwargs |= {"id": earlier["id"], "resume": "allow"}
        return init(*args, **kwargs)

    def _log(self, log: Method, run: Any, data: Any = None, step: Any = None, commit: Any = None) -> None:
        if run is self._run and data:
            values = {key: _plain(value) for key, value in data.items()}
            row = {key: value for key, value in values.items() if value is not None}
            self._notes["wandb"]["is_all_kept"] &= len(row) == len(data)
            self._history.add((row, step, commit))
            if any(row.get(key, last + 1) <= last for key, last in self._logged_until.items()):
                return
        log(run, data, step, commit)


def _plain(value: Any) -> Any:
    """None for an image or a table."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return value if isinstance(value, str | numbers.Real) else None


def warn_of(trackers: Sequence[object]) -> None:
    """At a resume, of those that are not known here."""
    if names := ", ".join(type(tracker).__name__ for tracker in trackers):
        logger.warning("%s may open a new run, and gets the steps since the last save again", names)
