"""What callbacks change about a model and its optimizers that no `state_dict` has: which parts train, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.utils import prune

from ..checkpoint.format.modules import bare_name, unwrap
from .patches import refuse

Description = dict[str, Any]


def describe(model: nn.Module, optimizers: Sequence[Any]) -> Description:
    modules, parameters = _modules(model), _parameters(model)
    return {
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "in_eval_mode": [name for name, module in modules.items() if not module.training],
        "untracked": [name for name, each in modules.items() if vars(each).get("track_running_stats") is False],
        "pruned": [(name, tensor) for name, module in modules.items() for tensor in _pruned_in(module)],
        "optimizers": [type(optimizer).__name__ for optimizer in optimizers],
        "groups": _groups(optimizers, parameters),
    }


def prune_as_saved(model: nn.Module, saved: Description | None) -> None:
    """Pruning renames a weight and adds its mask, so this comes before the weights are loaded."""
    modules = _modules(model) if saved and saved["pruned"] else {}
    for name, tensor in saved["pruned"] if saved else ():
        if tensor not in _pruned_in(modules[name]):
            prune.identity(modules[name], tensor)


def restore_groups(
    model: nn.Module, optimizers: Sequence[Any], saved: Description | None, counts: Sequence[int] = ()
) -> None:
    """With `counts`, each optimizer gets only that many of its groups. Their settings come with its state."""
    parameters = _parameters(model)
    own = _groups(optimizers, parameters)
    for index, (optimizer, now, groups) in enumerate(
        zip(optimizers, own, saved["groups"] if saved else (), strict=False)
    ):
        groups = groups[: counts[index] if index < len(counts) else None]
        if groups != now and all(name in parameters for group in groups for name in group):
            settings = [*optimizer.param_groups, *[optimizer.defaults] * len(groups)]
            optimizer.param_groups[:] = [
                each | {"params": [parameters[name] for name in group]}
                for each, group in zip(settings, groups, strict=False)
            ]


def restore(model: nn.Module, optimizers: Sequence[Any], saved: Description | None) -> None:
    """Before the optimizers' states are loaded. Checkpoints of older releases have nothing for it."""
    if saved is None:
        return
    if (kinds := [type(optimizer).__name__ for optimizer in optimizers]) != saved["optimizers"]:
        refuse(
            f"a change of optimizers, and the checkpoint has {saved['optimizers']} where this run has {kinds}",
            "make the same ones at every start, before training begins",
        )
    prune_as_saved(model, saved)
    restore_groups(model, optimizers, saved)
    frozen, in_eval_mode, untracked = ({*saved[key]} for key in ("frozen", "in_eval_mode", "untracked"))
    for name, parameter in _parameters(model).items():
        if parameter.requires_grad == (name in frozen):
            parameter.requires_grad_(name not in frozen)
    for name, module in _modules(model).items():
        module.training = name not in in_eval_mode
        if "track_running_stats" in vars(module):
            vars(module)["track_running_stats"] = name not in untracked


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    return {bare_name(f"{name}.")[:-1]: module for name, module in unwrap(model).named_modules()}


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {bare_name(name): parameter for name, parameter in unwrap(model).named_parameters()}


def _groups(optimizers: Sequence[Any], parameters: dict[str, nn.Parameter]) -> list[list[list[str | None]]]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    return [[[names.get(id(each)) for each in group["params"]] for group in one.param_groups] for one in optimizers]


def _pruned_in(module: nn.Module) -> list[str]:
    return [
        hook._tensor_name for hook in module._forward_pre_hooks.values() if isinstance(hook, prune.BasePruningMethod)
    ]
