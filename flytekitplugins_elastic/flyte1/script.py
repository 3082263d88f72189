"""`ElasticScript`: a task made of a script, module or executable that was written for torchrun."""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from flytekit import FlyteDirectory, FlyteFile, TaskMetadata, current_context, task
from flytekit.core.interface import Interface
from flytekit.core.python_function_task import PythonInstanceTask
from flytekit.extras.tasks.shell import OutputLocation

from ..config import Elastic, check_bool
from ..engine.worker.programs import Program
from . import arguments, shipping
from .node_paths import Place, Roots
from .task import ElasticTask

_METADATA = {
    *("retries", "timeout", "interruptible", "deprecated"),
    *("cache", "cache_version", "cache_serialize", "cache_ignore_input_vars"),
}


class ElasticScript(ElasticTask, PythonInstanceTask[Elastic]):
    """Give one of `script`, `module` and `executable`. Other keywords are those of `@task`.

    `args` may hold `{inputs.NAME}`, `{outputs.NAME}` and torchrun's `${local_rank}`. `outputs` maps
    names to `FlyteFile` or `FlyteDirectory`, or lists `OutputLocation`s for a script that picks its
    own paths. `pass_local_rank` adds the `--local-rank=N` of `torch.distributed.launch`. `cwd` is the
    folder that the program runs in.
    """

    is_program = True

    def __init__(
        self,
        name: str,
        *,
        script: str | os.PathLike[str] | None = None,
        module: str | None = None,
        executable: str | os.PathLike[str] | None = None,
        args: Sequence[object] = (),
        inputs: Mapping[str, type] | None = None,
        outputs: Mapping[str, type] | Sequence[OutputLocation] = (),
        pass_local_rank: bool = False,
        cwd: str | os.PathLike[str] | None = None,
        task_config: Elastic | None = None,
        **kwargs: Any,
    ) -> None:
        if [script, module, executable].count(None) != 2:
            raise ValueError(f"ElasticScript {name!r} needs exactly one of script=, module= and executable=.")
        if isinstance(args, str | bytes | Mapping | Set):
            raise ValueError(f"args={args!r} is not valid: use a list with one word in each item.")
        if not isinstance(task_config, Elastic | None):
            raise ValueError(f"task_config={task_config!r} is not valid: use this package's Elastic.")
        check_bool("pass_local_rank", pass_local_rank)
        _check_keywords(kwargs)
        folder = _defining_folder()
        self._program = _locate(script, module, executable, folder)
        if cwd is not None:
            self._program = replace(self._program, cwd=os.path.normpath(os.path.join(folder, cwd)))
        self._args = [*(["--local-rank=${local_rank}"] if pass_local_rank else []), *map(str, args)]
        self._outputs = _declare(outputs)
        input_names = [f"inputs.{each}" for each in inputs or {}]
        arguments.check([str(output.location) for output in self._outputs], input_names)
        arguments.check(self._args, [*input_names, *(f"outputs.{output.var}" for output in self._outputs)])
        interface = Interface(dict(inputs or {}), {output.var: output.var_type for output in self._outputs})
        super().__init__(name=name, task_config=task_config or Elastic(), interface=interface, **_with_metadata(kwargs))

    def execute(self, **inputs: Any) -> Any:
        values: dict[str, str | list[str]] = {}
        directories: list[Place] = []

        def prepare() -> tuple[Any, dict[str, Any]]:
            program = self._program.confirmed()
            values.update({f"inputs.{name}": arguments.as_words(value) for name, value in inputs.items()})
            places, roots = {}, Roots.here(folder := _working_directory())
            for output in self._outputs:
                path = values[f"outputs.{output.var}"] = _place(output, values, program.cwd or "", folder)
                place = places[output.var] = roots.place_of(path)
                directories.extend([place] if issubclass(output.var_type, FlyteDirectory) else [])
            made = {output.var: places[output.var] in directories for output in self._outputs if not output.location}
            outputs = {name: (place, made.get(name)) for name, place in places.items()}
            return _run, {"program": program, "templates": self._args, "values": values, "outputs": outputs}

        self.run_on_workers(inputs, prepare, directories, self._args)
        collected = [_collect(output, str(values[f"outputs.{output.var}"])) for output in self._outputs]
        return tuple(collected) if len(collected) > 1 else next(iter(collected), None)


def _run(
    program: Program, templates: list[str], values: arguments.Values, outputs: Mapping[str, tuple[Place, bool | None]]
) -> None:
    """Each output has its place, and whether it is a directory if the path is ours to make."""
    roots = Roots.here(_working_directory())
    for name, (place, is_directory) in outputs.items():
        values = {**values, f"outputs.{name}": (path := roots.path_of(place))}
        if is_directory is not None:
            os.makedirs(path if is_directory else os.path.dirname(path), exist_ok=True)
    program.run(arguments.fill(templates, values, os.environ["LOCAL_RANK"]))


def _working_directory() -> str:
    folder = current_context().working_directory
    return str(getattr(folder, "name", folder))


def _check_keywords(names: Iterable[str]) -> None:
    """A task's constructor takes any keyword, and ignores those that it does not know."""
    takers = [task, *(vars(base)["__init__"] for base in PythonInstanceTask.__mro__ if "__init__" in vars(base))]
    known = _METADATA.union(*(inspect.signature(taker).parameters for taker in takers))
    for name in names:
        if name not in known:
            fix = f"task_config=Elastic({name}=...)" if name in vars(Elastic()) else "the keywords of @task"
            raise ValueError(f"ElasticScript has no option {name!r}: use {fix}.")


def _with_metadata(options: dict[str, Any]) -> dict[str, Any]:
    """`@task` turns these into metadata. A task's constructor would drop them without a word."""
    names = options.keys() & _METADATA
    if names and "metadata" in options:
        raise ValueError(f"Give {', '.join(sorted(names))} inside metadata=, or leave metadata= out.")
    metadata = TaskMetadata(**{name: options.pop(name) for name in names})
    return {"metadata": metadata} | options


def _defining_folder() -> str:
    """Relative paths start at the file that defines the task, which is the same wherever it runs."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name in ("__init__", "__call__")):
        frame = frame.f_back
    return (
        os.path.dirname(os.path.abspath(frame.f_globals["__file__"]))
        if frame and "__file__" in frame.f_globals
        else os.getcwd()
    )


def _locate(script: object, module: str | None, executable: object, folder: str) -> Program:
    if module is not None:
        shipping.ship_module(module, [folder, os.getcwd()])
        return Program("module", module, (folder,))
    given = str(executable if script is None else script)
    if script is None and os.sep not in given:
        return Program("executable", given)
    places = [os.path.abspath(os.path.join(start, given)) for start in (folder, os.getcwd())]
    path = next(filter(os.path.isfile, places), given)
    if not os.path.isabs(path):  # An absolute path may exist in the task's image alone.
        raise FileNotFoundError(f"There is no {given!r} in {folder}: a relative path starts at the task's own file.")
    if os.path.isfile(path):
        shipping.ship(path, [os.path.dirname(path), folder])
    return Program("executable", path) if script is None else Program("script", path, (os.path.dirname(path),))


def _declare(outputs: Mapping[str, type] | Sequence[OutputLocation]) -> list[OutputLocation]:
    declared = (
        [OutputLocation(n, kind, "") for n, kind in outputs.items()] if isinstance(outputs, Mapping) else list(outputs)
    )
    for output in declared:
        if not (isinstance(output.var_type, type) and issubclass(output.var_type, FlyteFile | FlyteDirectory)):
            raise ValueError(f"The output {output.var!r} must be a FlyteFile or a FlyteDirectory.")
    return declared


def _place(output: OutputLocation, values: arguments.Values, cwd: str, working_directory: str) -> str:
    if output.location:
        return os.path.abspath(os.path.join(cwd, arguments.fill([str(output.location)], values)[0]))
    os.makedirs(working_directory, exist_ok=True)
    path = os.path.join(tempfile.mkdtemp(prefix="outputs-", dir=working_directory), output.var)
    return path if issubclass(output.var_type, FlyteDirectory) else f"{path}.{output.var_type.extension()}".rstrip(".")


def _collect(output: OutputLocation, path: str) -> Any:
    if not os.path.exists(path):
        raise FileNotFoundError(f"The program finished, but rank 0's node has no output {output.var!r} at {path}.")
    return FlyteDirectory(path) if issubclass(output.var_type, FlyteDirectory) else FlyteFile(path)
