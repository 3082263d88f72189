"""Fails when a private name of flytekit, torch or Python that the plugin leans on changes."""

import atexit
import contextvars
import inspect
import os
import sys
import tempfile
import threading

import torch
import torch.distributed as dist
from flytekit import FlyteDirectory, FlyteFile, task
from flytekit.bin.entrypoint import _dispatch_execute, setup_execution
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import FlyteContextManager
from flytekit.core.node import Node

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.checkpoint.format import cow
from flytekitplugins_elastic.engine.torch_registry import find_creator
from flytekitplugins_elastic.flyte1 import internals
from flytekitplugins_elastic.flyte1.entrypoint import Entrypoint


def test_the_execution_context(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYTE_INTERNAL_EXECUTION_ID", "run")
    with setup_execution(str(tmp_path), checkpoint_path="now", prev_checkpoint="before") as ctx:
        assert internals.checkpoint_paths(ctx.user_space_params) == ("now", "before")
        prefix, tags = internals.stats_scope(ctx.user_space_params)
        assert (prefix.endswith("user_stats"), "api_version" in tags) == (True, True)
        assert internals.execution_metadata(ctx.file_access)["flyte-execution-name"] == "run"


def test_the_step_that_stores_a_result(tmp_path):
    @task
    def probe() -> int:
        found.append(Entrypoint.running(probe))
        return 7

    found, folders = [], []
    (tmp_path / "inputs.pb").touch()
    with setup_execution(str(tmp_path / "raw")) as ctx:
        _dispatch_execute(ctx, lambda: probe, str(tmp_path / "inputs.pb"), str(tmp_path / "outputs"))
        (entrypoint,) = found
        assert (entrypoint.output_prefix, entrypoint.is_map_task) == (str(tmp_path / "outputs"), False)
        os.remove(os.path.join(ctx.execution_state.engine_dir, "outputs.pb"))
        assert entrypoint.store(entrypoint.dispatch_execute, folders.append) == 0
    assert os.listdir(folders[0]) == ["outputs.pb"]


def test_temporary_folders(tmp_path, monkeypatch):
    assert all(map(os.path.isdir, internals.folders_made_at_import()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    internals.remove_temporary_folder(kept := SyncCheckpoint("somewhere"))
    assert (os.listdir(tmp_path), kept.prev_exists()) == ([], False)


def test_a_threads_own_context_stack():
    def size():
        internals.begin_context_stack(FlyteContextManager.current_context())
        return FlyteContextManager.size()

    with FlyteContextManager.with_context(FlyteContextManager.current_context().new_builder()):
        assert contextvars.copy_context().run(size) == 1 < FlyteContextManager.size()


def test_downloaders():
    for remote in (FlyteFile.from_source("s3://bucket/file"), FlyteDirectory.from_source("s3://bucket/folder")):
        (downloader,) = filter(internals.is_downloader, vars(remote).values())
        assert type(downloader)(**vars(downloader)).local_path == remote.path


def test_tasks_and_nodes():
    @task(task_config=Elastic())
    def original() -> None: ...

    assert "_task_config" in vars(task(original.task_function))
    assert original.with_config(Elastic(2)).name.startswith(f"{original.name}_")
    node = Node("n", None, [], [], None)
    internals.set_entity(node, original)
    assert node.flyte_entity is original


def test_torchs_handler_registry():
    assert callable(find_creator("etcd-v2"))


def test_a_dtensors_extent():
    @task(task_config=Elastic(nproc_per_node=2))
    def extents() -> list[list[list[int]]]:
        from torch.distributed.tensor import Shard, distribute_tensor

        from flytekitplugins_elastic.checkpoint.client.sharded import _extent

        dist.init_process_group("gloo")
        tensor, found = distribute_tensor(torch.zeros(2, 5), dist.init_device_mesh("cpu", (2,)), [Shard(1)]), [0, 0]
        dist.all_gather_object(found, list(_extent(tensor)))
        return found

    assert extents() == [[[0, 0], [2, 3]], [[0, 3], [2, 2]]]


def test_pythons_own_exit_steps():
    assert all(map(callable, (threading._shutdown, atexit._run_exitfuncs, atexit._clear)))
    assert threading.current_thread()._daemonic is threading.current_thread().daemon


def test_lightnings_sigterm_handler():
    import lightning

    from flytekitplugins_elastic.engine.worker.lightning_handler import is_alone_under_resumable

    ours = type("Resumable", (lightning.Callback,), {"__module__": "flytekitplugins_elastic.frameworks"})
    verdicts = []
    for callbacks in ([], [ours()]):
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=callbacks)
        trainer._signal_connector.register_signal_handlers()
        verdicts.append(is_alone_under_resumable())
        trainer._signal_connector.teardown()
    assert verdicts == [False, True]


def test_torchs_store_factory():
    parameters = inspect.signature(sys.modules["torch.distributed.rendezvous"]._create_c10d_store).parameters
    assert list(parameters)[:5] == ["hostname", "port", "rank", "world_size", "timeout"]


def test_torchs_native_log_level(monkeypatch):
    from flytekitplugins_elastic.engine.rendezvous import native_log

    monkeypatch.setattr(native_log, "_holders", set())
    native_log.hide_warnings("test")
    assert native_log._level.value == 2
    native_log.show_warnings("test")
    assert native_log._level.value == 1


def test_the_copy_on_write_flag():
    view = (whole := torch.zeros(8))[2:]
    mark = cow.mark(view)
    assert cow.address_of(view) - cow.address_of(whole) == 8
    assert cow.has_mark(view, mark)
    address = cow.address_of(whole)
    whole.data[0] = 1
    assert not cow.has_mark(view, mark)
    assert whole.data_ptr() == address, "the write has copied nothing"
    assert cow.mark(view) not in (None, mark)
