"""The private names of Flyte 2's SDK that the plugin uses. A test covers each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flyte import _initialize
from flyte._context import internal_ctx
from flyte._internal.runtime import convert, io
from flyte.models import NativeInterface, TaskContext
from flyte.syncify import syncify
from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument

from ..engine.protocol.texts import MAX_ERROR, shorten


def task_context() -> TaskContext | None:
    return internal_ctx().data.task_context


def settings() -> Any:
    """What `flyte.init` has set, without the client, which cannot go to another process."""
    found = _initialize._get_init_config()
    return found and found.replace(client=None)


@contextmanager
def entered(context: TaskContext, init_settings: Any) -> Iterator[None]:
    _initialize._init_config = _initialize._init_config or init_settings
    with internal_ctx().replace_task_context(context):
        yield


def stop_background_loop() -> None:
    syncify._bg_loop.stop()


def revive_background_loop() -> None:
    """`import flyte` starts the thread on which its synchronous functions run, and a fork has lost that thread."""
    background: Any = syncify._bg_loop
    if not background.thread.is_alive():
        background.__init__(background.thread.name)


async def read_inputs(context: TaskContext, interface: NativeInterface) -> tuple[dict[str, Any], Any]:
    """Also gives the outputs that the caller has declared as artifacts."""
    assert context.input_path is not None, "a pod is given its inputs as a file"
    inputs = await io.load_inputs(context.input_path, path_rewrite_config=context.raw_data_path.path_rewrite)
    return await convert.convert_inputs_to_native(inputs, interface), inputs.declared_artifacts


async def outputs_file(value: Any, interface: NativeInterface, name: str, artifacts: Any) -> tuple[str, bytes]:
    outputs = await convert.convert_from_native_to_outputs(value, interface, name, declared=artifacts)
    return io._OUTPUTS_FILE_NAME, outputs.proto_outputs.SerializeToString()


def error_file(error: Exception) -> tuple[str, bytes]:
    converted = convert.convert_from_native_to_error(error)
    contents = ContainerError(
        code=converted.err.code,
        message=shorten(converted.err.message, MAX_ERROR),
        kind=ContainerError.RECOVERABLE if converted.recoverable else ContainerError.NON_RECOVERABLE,
        origin=converted.err.kind,
    )
    return io._ERROR_FILE_NAME, ErrorDocument(error=contents).SerializeToString()
