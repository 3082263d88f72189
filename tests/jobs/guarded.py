"""Does one thing after another under a standby's guard, and checks where it pauses and what it finds stale."""

import contextlib
import fcntl
import importlib
import logging
import multiprocessing
import operator
import os
import platform
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
import torch.distributed as dist

from flytekitplugins_elastic import checkpoint
from flytekitplugins_elastic.engine.standby import promotion
from flytekitplugins_elastic.engine.standby.effects import unaudited_calls
from flytekitplugins_elastic.engine.standby.files import FileGuard
from flytekitplugins_elastic.engine.standby.gpus import GpuRoom, gpu_calls
from flytekitplugins_elastic.engine.standby.guard import Guard
from flytekitplugins_elastic.engine.standby.peers import PeerGuard
from flytekitplugins_elastic.engine.standby.variables import variable_reads

RESTARTS = "TORCHELASTIC_RESTART_COUNT"
A_TASK = "import flytekit\n@flytekit.task\ndef train() -> None: ..."
TENSORS = {"weight": torch.ones(2)}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.suffix != ".lock"}


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as folder:
        os.chdir(folder)
        Path("live.log").write_text("step 1\n")
        Path("runs").mkdir()
        yield
        os.chdir(sys.argv[2])


@contextlib.contextmanager
def guarded(when_paused=lambda: None):
    def wait(where):
        guard.pauses.append(where)
        when_paused()

    guard = Guard(wait)
    guard.pauses = []
    guard.install()
    try:
        yield guard
    finally:
        guard.lift()


def pauses_before(expected, act):
    def nothing_has_changed():
        seen.append(contents())

    with new_folder():
        before, seen = contents(), []
        with guarded(nothing_has_changed) as guard:
            act()
        assert len(guard.pauses) == 1 and expected in guard.pauses[0], (expected, guard.pauses)
        assert seen == [before], expected
        assert "writes" not in guard.pauses[0] or contents() != before, f"{expected} did not go on"


def table():
    import pyarrow

    return pyarrow.table({"a": [1]})


def save_safetensors(path):
    from safetensors.torch import save_file

    save_file(TENSORS, path)


def load_safetensors(path):
    from safetensors.torch import load_file

    load_file(path)


def parquet():
    import pyarrow.parquet

    return pyarrow.parquet


def write_with_pyarrow():
    import pyarrow as pa
    from pyarrow import csv, dataset, feather

    return {
        "feather": lambda: feather.write_feather(table(), "feather"),
        "csv": lambda: csv.write_csv(table(), "csv"),
        "dataset": lambda: dataset.write_dataset(table(), "dataset", format="parquet"),
        "stream": lambda: pa.ipc.new_stream("stream", table().schema).close(),
        "file": lambda: pa.ipc.new_file("file", table().schema).close(),
        "native": lambda: pa.OSFile("native", "wb").close(),
        "output": lambda: pa.output_stream("output").close(),
        "mapped": lambda: pa.create_memory_map("mapped", 8).close(),
    }


def use_obstore(method, *arguments):
    from obstore.store import LocalStore

    getattr(LocalStore("."), method)(*arguments)


def through_a_link():
    folder = tempfile.mkdtemp(dir=sys.argv[2])
    os.symlink(os.path.abspath("live.log"), f"{folder}/link")
    Path(folder, "link").write_text("")


def in_a_thread():
    thread = threading.Thread(target=Path("thread").touch)
    thread.start()
    thread.join()


def start_process(method):
    process = multiprocessing.get_context(method).Process(target=int)
    process.start()
    process.kill()
    process.join()


def step():
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()


def effects():
    server = socket.create_server(("127.0.0.1", 0))
    for expected, act in (
        ("live.log", lambda: logging.FileHandler("live.log", "w").close()),
        ("live.log", lambda: os.remove("live.log")),
        ("live.log", lambda: os.rename("live.log", "old.log")),
        ("live.log", lambda: os.truncate("live.log", 0)),
        ("live.log", through_a_link),
        ("runs", lambda: shutil.rmtree("runs")),
        ("runs/1", lambda: os.makedirs("runs/1")),
        ("soft.lock", lambda: (os.close(os.open("soft.lock", os.O_CREAT | os.O_EXCL)), os.mkdir("soft"))),
        ("after", lambda: (tempfile.TemporaryFile(dir=".").close(), Path("after").touch())),
        ("thread", in_a_thread),
        ("a.npy", lambda: np.save("a.npy", np.ones(2))),
        ("a.db", lambda: sqlite3.connect("a.db").close()),
        ("a.pt", lambda: torch.save(TENSORS, "a.pt")),
        ("a.safetensors", lambda: save_safetensors("a.safetensors")),  # It is imported under the guard here,
        ("b.safetensors", lambda: save_safetensors("b.safetensors")),  # and before the guard here.
        ("a.parquet", lambda: parquet().write_table(table(), "a.parquet")),
        *write_with_pyarrow().items(),
        ("starts a process", lambda: subprocess.run(["true"])),
        ("starts a process", lambda: start_process("fork")),
        ("starts a process", lambda: start_process("spawn")),
        ("connects to", lambda: socket.create_connection(server.getsockname()).close()),
        ("obstore", lambda: use_obstore("put", "blob", b"1")),
        ("obstore", lambda: use_obstore("get", "live.log")),
        ("a store on port", lambda: dist.TCPStore("127.0.0.1", 0, is_master=True)),
        ("first step", step),
        ("first use of checkpoint", checkpoint.load),
        ("first use of checkpoint", lambda: __import__("fsspec").filesystem("elastic-agent").exists("last.ckpt")),
    ):
        os.environ["MASTER_PORT"] = "1"
        pauses_before(expected, act)

    for read in (lambda: os.getenv(RESTARTS), lambda: os.environ[RESTARTS], lambda: dict(os.environ)[RESTARTS]):
        os.environ[RESTARTS] = "0"
        with guarded(lambda: os.environ.update({RESTARTS: "1"})):
            assert read() == "1"

    with new_folder(), guarded() as guard:
        os.makedirs("runs", exist_ok=True)
        with filelock.FileLock("runs/data.lock"), tempfile.TemporaryDirectory() as own, tempfile.TemporaryFile():
            os.mkdir(f"{own}/inner")
            torch.save(TENSORS, f"{own}/inner/a.pt")
            os.rename(f"{own}/inner/a.pt", f"{own}/inner/b.pt")
            torch.load(f"{own}/inner/b.pt")
        Path(os.devnull).write_text("nothing")
        platform.architecture()
        assert (found := (guard.pauses, guard.stale_read())) == ([], None), found
        guard.lift()
        torch.save(TENSORS, "after.pt")
        assert (guard.pauses, type(os.stat)) == ([], type(len))

    with new_folder(), guarded() as guard:
        before = contents()
        Path(tempfile.mkdtemp(dir="runs"), "rows.arrow").touch()
        guard.remove_temporary_files()
        assert (guard.pauses, contents()) == ([], before)

    def take_the_lock():
        with open("data.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with new_folder(), guarded(take_the_lock) as guard, filelock.FileLock("data.lock"):
        Path("data").touch()
        assert "data.lock" in guard.stale_read()

    def write_between_check_and_promotion(news):
        if news.kind == "promoted":
            writer.start()
            writer.join(0.1)
            has_begun.set()

    (orders, agent), writer, has_begun = os.pipe(), threading.Thread(target=Path("data").touch), threading.Event()
    with new_folder():
        promotion.stand_by(orders, write_between_check_and_promotion)
        with filelock.FileLock("data.lock"):
            os.write(agent, promotion.encode_order({}))
            has_begun.wait()
            writer.join()
            with pytest.raises(BlockingIOError):
                take_the_lock()


def names():
    """A name that a library drops would only stop being guarded."""
    for module, path, _ in (
        *unaudited_calls(FileGuard(print), print),
        *variable_reads(print),
        *PeerGuard(print, threading.Event()).calls(),
        *(call for room in GpuRoom for call in gpu_calls(room, print)),
    ):
        assert callable(operator.attrgetter(path)(importlib.import_module(module)))


def is_stale_after(read, change, prepare=lambda: None):
    with new_folder():
        prepare()
        with guarded() as guard:
            read()
            assert (guard.pauses, guard.stale_read()) == ([], None)
        change()
        return guard.stale_read()


def reads():
    import pyarrow as pa

    from flytekitplugins_elastic.flyte1.context import _DownloadOnce

    def log():
        Path("live.log").write_text("step 1\nstep 2\n")

    def write_module(text):
        Path("settings.py").write_text(text)
        subprocess.run([sys.executable, "-S", "-m", "py_compile", "settings.py"], check=True)

    def link_to(target):
        os.symlink(target, "new")
        os.replace("new", "latest")

    def import_module():
        sys.path.insert(0, os.getcwd())
        __import__("settings")
        del sys.path[0], sys.modules["settings"]

    for read in (Path("live.log").read_text, Path("live.log").stat, lambda: pa.memory_map("live.log")):
        assert "live.log has changed" in is_stale_after(read, log)
    assert "done has changed" in is_stale_after(lambda: os.path.exists("done"), Path("done").touch)
    assert "runs has changed" in is_stale_after(lambda: [*Path("runs").glob("*")], Path("runs/1").touch)
    assert "latest has changed" in is_stale_after(
        Path("latest").readlink, lambda: link_to("live.log"), lambda: link_to("runs")
    )
    assert "settings.py" in is_stale_after(
        import_module, lambda: write_module("lr = 20"), lambda: write_module("lr = 1")
    )
    for read, write, path in (
        (torch.load, lambda path: torch.save(TENSORS, path), "runs/a"),
        (load_safetensors, save_safetensors, "runs/a"),
        (parquet().read_table, lambda path: parquet().write_table(table(), path), "runs/a"),
        (lambda _: parquet().read_table("runs"), lambda path: parquet().write_table(table(), path), "runs/a"),
    ):
        assert path in is_stale_after(lambda: read(path), lambda: os.utime(path, (0, 0)), lambda: write(path))  # noqa: B023

    assert not is_stale_after(import_module, Path("model.pt").touch, lambda: write_module("lr = 1"))
    assert not is_stale_after(import_module, Path("model.pt").touch, lambda: write_module(A_TASK))
    assert not is_stale_after(lambda: os.makedirs("runs", exist_ok=True), Path("runs/1").touch)
    assert not is_stale_after(lambda: os.listdir("runs"), Path("runs/data.lock").touch)
    download = _DownloadOnce(lambda local_path: Path(local_path).touch, {"local_path": f"{sys.argv[2]}/input"})
    assert not is_stale_after(download, download, download)


def gpus():
    """NVML is a stand-in, and torch refuses each call once the standby goes on."""
    import pynvml

    def goes_as_far_as(act, used_gib, mode=pynvml.NVML_COMPUTEMODE_DEFAULT):
        memory = SimpleNamespace(total=80 << 30, used=used_gib << 30)
        vars(pynvml).update(nvmlDeviceGetMemoryInfo=lambda _: memory, nvmlDeviceGetComputeMode=lambda _: mode)
        with guarded() as guard, contextlib.suppress(AssertionError, RuntimeError):
            act()
        return "".join(guard.pauses)

    def on_the_default_device():
        with torch.device("cuda", 0):
            torch.nn.Linear(2**14, 2**14)

    del os.environ["CUDA_VISIBLE_DEVICES"]
    vars(pynvml).update(nvmlInit=int, nvmlShutdown=int, nvmlDeviceGetCount=lambda: 1, nvmlDeviceGetHandleByIndex=int)
    model = torch.nn.Linear(2**14, 2**14, device="meta")
    for small in (lambda: torch.ones(1, device="cuda"), lambda: torch.ones(1).cuda()):
        assert "before it starts CUDA" in goes_as_far_as(small, 75)
        assert "before it starts CUDA" in goes_as_far_as(small, 1, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        assert not goes_as_far_as(small, 60)
    for large in (model.cuda, lambda: model.to("cuda:0"), lambda: model.to_empty(device="cuda"), on_the_default_device):
        assert "first large allocation" in goes_as_far_as(large, 60)
        assert not goes_as_far_as(large, 20)
    assert not goes_as_far_as(lambda: (model.to(torch.bfloat16), torch.empty(2**30, device="meta")), 60)
    for read in (lambda: torch.cuda.mem_get_info(), lambda: pynvml.nvmlDeviceGetMemoryInfo(0)):
        assert "free memory" in goes_as_far_as(read, 20)
    assert "to" not in vars(torch.Tensor) and type(torch.empty) is type(len)


def collectives():
    """Rank 0 pauses on its way to each of these, for longer than their time-out."""
    timeout, store = timedelta(seconds=0.3), dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    rank, total = int(os.environ["RANK"]), torch.ones(1)
    dist.init_process_group("gloo")
    group = dist.new_group()

    def stay_paused():
        if store.add(f"paused {name}", 1) == 2:
            time.sleep(2 * timeout.total_seconds())
            store.set(f"promoted {name}", "")
        store.wait([f"promoted {name}"])
        group.set_timeout(timedelta(minutes=5))  # Promoted ranks may be slow on a busy machine.

    for name, act in {
        "a new group": dist.new_group,
        "all_reduce": lambda: dist.all_reduce(total, group=group),
        "DDP": lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group),
        "the store": lambda: store.get("key") if rank else store.set("key", ""),
    }.items():
        dist.barrier()
        for key in ("standby/paused", *(f"standby/{each}/{n}" for each in range(3) for n in range(1, 4))):
            store.delete_key(key)
        dist.barrier()
        group.set_timeout(timeout)
        with guarded(stay_paused) as guard:
            dist.barrier()
            if rank == 0:
                Path(sys.argv[2], name).touch()
            act()
        assert [("has paused" if rank else name) in where for where in guard.pauses] == [True], (name, guard.pauses)
    assert total.item() == 2


if __name__ == "__main__":
    globals()[sys.argv[1]]()
