"""Loads a task from a file, and gives the template that `pyflyte run --remote` would register."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from flyteidl.core.tasks_pb2 import TaskTemplate
from flytekit.configuration import FastSerializationSettings, ImageConfig, SerializationSettings
from flytekit.configuration.default_images import DefaultImages
from flytekit.core.context_manager import ExecutionState, FlyteContextManager
from flytekit.tools.module_loader import add_sys_path
from flytekit.tools.translator import get_serializable

from ..cluster.errors import InvalidTaskError
from .task import ElasticTask


def elastic_tasks(file: Path) -> dict[str, ElasticTask]:
    """Imports the file."""
    return {name: value for name, value in vars(_load(file.resolve())).items() if isinstance(value, ElasticTask)}


def load_task(file: Path, name: str) -> ElasticTask:
    tasks = elastic_tasks(file)
    if name not in tasks:
        fix = f"use {' or '.join(tasks)}" if tasks else "give a task a task_config=Elastic(...)"
        raise InvalidTaskError(f"{file} has no Elastic task named {name!r}: {fix}.")
    return tasks[name]


def serialize(
    task: ElasticTask, project: str, domain: str, images: Sequence[str] = (), fast: bool = True
) -> TaskTemplate:
    """`images` are as for pyflyte's `--image`. With `fast` the code comes from an archive, not from the image."""
    ctx = FlyteContextManager.current_context()
    # During an execution, flytekit names an ImageSpec's image without building or pushing it.
    executing = ctx.new_execution_state().with_params(mode=ExecutionState.Mode.LOCAL_TASK_EXECUTION)
    try:
        settings = SerializationSettings(
            image_config=ImageConfig.validate_image(None, "image", tuple(images)),
            project=project,
            domain=domain,
            version="unregistered",
            fast_serialization_settings=FastSerializationSettings(enabled=fast, destination_dir="."),
        )
        with FlyteContextManager.with_context(ctx.with_execution_state(executing)), redirect_stdout(sys.stderr):
            spec: Any = get_serializable(OrderedDict(), settings, task)
        template: TaskTemplate = spec.template.to_flyte_idl()
    except Exception as error:  # flytekit raises many kinds for a wrong image or pod template.
        raise InvalidTaskError(f"flytekit cannot serialize {task.name}: {error}") from error
    return template


def is_stock_image(image: str) -> bool:
    """flytekit's own image, which has neither torch nor this plugin."""
    return bool(image == DefaultImages.find_image_for())


def _load(file: Path) -> ModuleType:
    if file.suffix != ".py":
        raise InvalidTaskError(f"{file} is not a Python file: name the .py file that defines the task.")
    # As with pyflyte, the module's name starts below the first folder that is not a package.
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    try:
        with add_sys_path(root), redirect_stdout(sys.stderr):  # Standard output is the manifest's.
            module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise InvalidTaskError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise InvalidTaskError(f"Another module is already named {name!r}: rename {file}.")
    return module
