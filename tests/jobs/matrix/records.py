"""Reads back what a run has left: its weights, its callbacks' states, and the history in each kind of log."""

import csv
import hashlib
import json
import re
from pathlib import Path

import torch

TIMED = re.compile(r"runtime|per_sec|\btime\b|time_elapsed|DeviceStatsMonitor\.|^_")


def plain(value):
    """As JSON, with a digest for each tensor, and without the folders and ids that differ between pods or runs."""
    if isinstance(value, dict):
        return {plain(str(key)): plain(each) for key, each in value.items() if not TIMED.search(str(key))}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.detach().double().numpy().tobytes()).hexdigest()[:12]
    if isinstance(value, str):
        return re.sub(
            r"^.*/(undisturbed|killed|without)/(disk-[^/]+)?|\b[0-9a-f]{32}\b|/\d{15,}/|/\w{8}/check", "*", value
        )
    return value if isinstance(value, int | None) else repr(value)


def logs_in(folder):
    """One entry for each logger's folder or tracker's run, so that a second one shows."""
    folder = Path(folder)
    events = sorted({path.parent for path in folder.rglob("events.out.tfevents.*")})
    return {
        "csv": {str(path.relative_to(folder)): rows_of(path) for path in folder.rglob("metrics.csv")},
        "tensorboard": [scalars_of(each) for each in events],
        "wandb": [history_of(path) for path in folder.rglob("offline-run-*/*.wandb")],
        "versions": sorted(path.name for path in folder.rglob("version_*")),
    }


def rows_of(path):
    with open(path, newline="") as file:
        return [plain({key: value for key, value in row.items() if value}) for row in csv.DictReader(file)]


def scalars_of(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for path in folder.glob("events.out.tfevents.*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return plain({tag: sorted(points) for tag, points in found.items()})


def history_of(path):
    from wandb.proto.wandb_internal_pb2 import Record

    rows = []
    for data in leveldb_records(path.read_bytes()):
        if (record := Record.FromString(data)).HasField("history"):
            rows.append(
                {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            )
    return plain(rows)


def leveldb_records(data):
    """W&B has no reader for its files, which are LevelDB logs with a header of 7 bytes."""
    place, pieces = 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces += data[place + 7 : (place := place + 7 + length)]
        if kind in (1, 4):
            yield pieces
            pieces = b""


def mlflow_runs(uri):
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])

    def history(run, key):
        return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, key))

    return [(run.info.status, plain({key: history(run, key) for key in run.data.metrics})) for run in runs]
