"""The private names of flytekit that the plugin reads or writes, but for `entrypoint`'s. A test covers each."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from flytekit.configuration import Config
from flytekit.core import data_persistence
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.context_manager import ExecutionParameters, FlyteContext, flyte_context_Var
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.node import Node
from flytekit.interfaces.stats.taggable import TaggableStats

_TENSOR_LOADERS = ("flytekit.extras.pytorch.native", "flytekit.extras.pytorch.checkpoint")
_swapping = threading.RLock()


class _TorchWithoutCuda:
    cuda = SimpleNamespace(is_available=lambda: False)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)


@contextlib.contextmanager
def tensors_on_the_cpu() -> Iterator[None]:
    """flytekit loads tensor and module inputs onto GPU 0, where the agent would then hold a context."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _TENSOR_LOADERS)):
            stack.enter_context(_swapping)
            stack.callback(setattr, module, "torch", module.torch)
            vars(module)["torch"] = _TorchWithoutCuda()
        yield


def checkpoint_paths(params: ExecutionParameters) -> tuple[str | None, str | None]:
    """This attempt's and the previous one's."""
    checkpoint: Any = params._checkpoint
    return (checkpoint._checkpoint_dest, checkpoint._checkpoint_src) if checkpoint else (None, None)


def remove_temporary_folder(checkpoint: SyncCheckpoint) -> None:
    """Its `write` needs that folder, and a worker that is killed would leave it behind."""
    checkpoint._td.cleanup()


def folders_made_at_import() -> tuple[str, str]:
    return data_persistence.flyte_tmp_dir, Config.local_sandbox_path


def begin_context_stack(ctx: FlyteContext) -> None:
    """For a thread of ours, which would otherwise push and pop on the list of the thread that started it."""
    flyte_context_Var.set([ctx])


def stats_scope(params: ExecutionParameters) -> tuple[str, dict[str, str]] | None:
    stats = params.stats
    return (stats._full_prefix, stats._tags) if isinstance(stats, TaggableStats) else None


def execution_metadata(file_access: FileAccessProvider) -> dict[str, str] | None:
    return file_access._execution_metadata


def is_downloader(obj: object) -> bool:
    """Whether this is what a FlyteFile or FlyteDirectory calls to fetch itself to its `local_path`."""
    return type(obj).__name__ in ("_FlyteFileDownloader", "_FlyteDirectoryDownloader")


def set_entity(node: Node, task: object) -> None:
    node._flyte_entity = task


def rename(task: Any, name: str, find_variable: Callable[[], str]) -> None:
    """For a copy of a task, which a pod must load by the original's variable."""
    task._name, task.find_lhs = name, find_variable
    task.reset_command_fn()


class GuardedConfig:
    """Stands in for `PythonTask._task_config`, which `with_overrides` overwrites for every node at once."""

    config: Any

    @property
    def _task_config(self) -> Any:
        return self.config

    @_task_config.setter
    def _task_config(self, config: Any) -> None:
        if config != self.config:
            raise ValueError(
                "with_overrides(task_config=...) cannot apply to this node alone, as with map_task: "
                "define a second task with that Elastic config, and use it instead."
            )
