"""`load(into=)`: puts a saved state into the tensors and objects of a live one."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..format import classes
from ..format.builder import Builder, Path, attribute_path, item_path, path_text, sharded_of, tag_of
from ..format.cow import address_of
from ..format.modules import bare_name, meet, unwrap
from ..format.tree import MAPPINGS, SEQUENCES
from .loan import Copy, GuardedViews

_TENSOR_TAGS = ("tensor", "sparse", "dtensor")


class Filler(Builder):
    """Its tensors are views of the server's memory, so whatever it keeps of them is a copy.

    Call `fill`, then load the pieces of `dtensors`, then call `finish`.
    """

    def __init__(self, views: GuardedViews, is_source: bool, copy: Copy) -> None:
        super().__init__(views)
        self._shape_of, self._copy = views.shape_and_dtype, copy
        self.dtensors: dict[int, torch.Tensor] = {}
        self.homeless: list[Path] = []
        """Saved tensors that `into` had no place for."""
        self.unfilled: list[Path] = []
        """Tensors and objects of `into` that the checkpoint has nothing for."""
        self.bare_optimizers: list[tuple[Path, list[int]]] = []
        """New optimizers' state dicts in `into`, each with the sizes of its groups. Filling one restores nothing."""
        self._is_source = is_source
        self._copies: dict[int, torch.Tensor] = {}
        self._filled_from: dict[tuple[Any, ...], int] = {}
        self._loads: list[tuple[Callable[[Any], object], Any, Path]] = []
        self._is_in_object = False
        """What an object is handed must be the saved state alone, and may differ in shape from the one that it has."""
        self._is_in_state_dict = False
        """Of a module, whose tensors keep their dtype, as in its own `load_state_dict`."""
        self._refilled: set[int] = set()

    def fill(self, node: Any, own: Any, path: Path) -> Any:
        tag = tag_of(node)
        if classes.is_stateful(own):
            return self._fill_object(node, own, path)
        if tag in _TENSOR_TAGS and isinstance(own, torch.Tensor) and not nn.parameter.is_lazy(own):
            return self._fill_tensor(node, own, path)
        if tag in MAPPINGS and isinstance(own, Mapping):
            return self._fill_mapping(node, own, path)
        if tag in SEQUENCES and isinstance(own, list | tuple | deque):
            return self._fill_sequence(node, own, path)
        if tag == "instance" and type(own).__qualname__ == node[1].partition(":")[2]:
            return self._fill_instance(node, own, path)
        if tag == "instance" and tag_of(node[2]) in MAPPINGS and isinstance(own, Mapping):
            return self._fill_mapping(node[2], own, path)
        if not isinstance(own, torch.Tensor):
            self._note_unfilled(own, path)
        return self._refill(self.build(node, path), own)

    def finish(self) -> None:
        for load_state_dict, state, path in self._loads:
            try:
                load_state_dict(state)
            except Exception as error:
                raise ValueError(f"{path_text(path)} does not take the state that was saved: {error}") from error

    def data(self, index: int) -> torch.Tensor:
        view = self.tensors[index]
        if id(view) not in self._copies:  # Tied tensors have one view.
            self._copies[id(view)] = view.clone()
        return self._copies[id(view)]

    def tensor(self, node: list[Any], path: Path) -> torch.Tensor:
        if not self._is_in_object:
            self.homeless.append(path)
        if node[0] != "dtensor":
            built: torch.Tensor = super().tensor(node, path)
            return built
        if not self._is_source:
            raise ValueError(
                f"{path_text(path)} was saved as a DTensor, and `into` has no tensor there: "
                "use checkpoint.load(into=state), with the model and the optimizer themselves in the state."
            )
        saved = sharded_of(node)
        return self.dtensors.setdefault(saved.index, torch.empty(saved.shape, dtype=saved.dtype, device="cpu"))

    def _fill_tensor(self, node: list[Any], own: torch.Tensor, path: Path) -> torch.Tensor:
        tag = tag_of(node)
        saved = self.tensors[node[0]] if tag == "tensor" else Builder.tensor(self, node, path)
        may_change = tag != "dtensor" and self._is_in_object and type(own) in (torch.Tensor, nn.Parameter)
        if may_change and (saved.shape, saved.dtype) != (own.shape, own.dtype):
            return self.tensor(node, path).to(own.device)
        if saved.shape != own.shape:
            shapes = f"shape {tuple(saved.shape)}, and `into` has {tuple(own.shape)}"
            raise ValueError(f"{path_text(path)} was saved with {shapes}.")
        if own.is_meta:
            raise ValueError(f"{path_text(path)} is on the meta device, which holds no values: call to_empty() first.")
        if tag == "dtensor":
            return self.dtensors.setdefault(saved.index, own)
        if hasattr(own, "to_local"):
            from .sharded import own_piece

            own.to_local().copy_(own_piece(saved, own))
            return own
        if own.layout is not saved.layout or (tag == "tensor" and self._is_taken(own, saved)):
            return self.tensor(node, path).to(own.device)
        if own.dtype != saved.dtype and not (self._is_in_state_dict or own.requires_grad):
            _fit_dtype(own, saved, path)
        if own.layout is torch.strided:
            return self._copy(own, saved)
        return own.copy_(saved) if own.layout is torch.sparse_coo else saved.to(own.device)

    def _refill(self, saved: Any, own: Any) -> Any:
        """The program may have another name for a set or an array, as it may for a list."""
        if self._is_in_object or type(own) is not type(saved) or id(own) in self._refilled:
            return saved
        if type(own) is set:
            own.clear()
            own.update(saved)
        elif type(own) is np.ndarray and own.flags.writeable and (own.shape, own.dtype) == (saved.shape, saved.dtype):
            own[...] = saved
        else:
            return saved
        self._refilled.add(id(own))
        return own

    def _is_taken(self, own: torch.Tensor, saved: torch.Tensor) -> bool:
        """`into` may have one tensor in two places that were saved apart, as a start value often is."""
        place = own.device, address_of(own), own.shape, own.stride()
        return own.numel() > 0 and self._filled_from.setdefault(place, id(saved)) != id(saved)

    def _fill_mapping(self, node: list[Any], own: Mapping[Any, Any], path: Path) -> Any:
        saved = dict(zip(self.keys(node[1], path), node[2], strict=True))
        is_new_optimizer = not self._is_in_object and "param_groups" in own and own.get("state") == {}
        if is_new_optimizer and self._items(saved.get("state"), path):
            self.bare_optimizers.append((path, [len(group["params"]) for group in own["param_groups"]]))
        was_in_state_dict = self._is_in_state_dict
        self._is_in_state_dict |= node[3] is not None or hasattr(own, "_metadata")
        items = {key: self.fill(item, _place_in(own, key, item), item_path(path, key)) for key, item in saved.items()}
        self._is_in_state_dict = was_in_state_dict
        unsaved = own.keys() - saved.keys()
        for key in unsaved:
            self._note_unfilled(own[key], item_path(path, key))
        if self._is_in_object or not isinstance(own, MutableMapping):
            mapping = self.mapping(node, items, path)
            if isinstance(mapping, defaultdict) and isinstance(own, defaultdict):
                mapping.default_factory = own.default_factory
            return mapping
        for key in unsaved if len(path) > 1 else ():  # The program had removed them. At the top, they are new keys.
            if not _is_live(own[key]):
                del own[key]
        for key, item in items.items():
            own[key] = item
        return own

    def _fill_sequence(self, node: list[Any], own: Any, path: Path) -> Any:
        if len(own) != len(node[1]):
            self._note_unfilled([item for item in own if classes.is_stateful(item)], path)
        twins = own if len(own) == len(node[1]) else [None] * len(node[1])
        items = [self.fill(*pair, item_path(path, i)) for i, pair in enumerate(zip(node[1], twins, strict=True))]
        if self._is_in_object or isinstance(own, tuple) or len(items) > (getattr(own, "maxlen", None) or len(items)):
            return self.sequence(node, items)
        own.clear()
        own.extend(items)
        return own

    def _fill_instance(self, node: list[Any], own: Any, path: Path) -> Any:
        twins, contents = classes.attributes_of(own), None
        if node[2] is not None:
            contents = self.fill(node[2], own, path)
        saved = zip(node[3], node[4], strict=True)
        attributes = {name: self.fill(item, twins.get(name), attribute_path(path, name)) for name, item in saved}
        for name in twins.keys() - attributes.keys():
            self._note_unfilled(twins[name], attribute_path(path, name))
        if self._is_in_object or isinstance(own, str | tuple):
            return self.instance(node, contents, attributes, path)
        classes.set_attributes(own, attributes)
        return own

    def _fill_object(self, node: Any, own: Any, path: Path) -> Any:
        was_in_object, self._is_in_object = self._is_in_object, True
        target = meet(unwrap(own)) if isinstance(own, nn.Module) else own
        load = target.load_state_dict
        if isinstance(target, nn.Module) and tag_of(node) in MAPPINGS:
            state = self._module_state(node, target.state_dict(), path)
        elif isinstance(target, torch.optim.Optimizer) and tag_of(node) in MAPPINGS:
            state = self.fill(node, self._optimizer_places(node, target, path), path)
            if not self._is_source:  # Another job's weights may have had another dtype.
                load = partial(_load_without_casts, target)
        else:  # A loader's state_dict starts its workers, so it is called only if it has to be.
            state = self.fill(node, target.state_dict() if _needs_places(node) else None, path)
        self._is_in_object = was_in_object
        self._loads.append((load, state, path))
        return own

    def _module_state(self, node: list[Any], places: dict[str, Any], path: Path) -> Any:
        names, saved = {bare_name(key): key for key in places}, [bare_name(key) for key in self.keys(node[1], path)]
        if not names.keys() & saved:  # It was saved as the state_dict of a DDP wrapper.
            saved = [name.removeprefix("module.") for name in saved]
        keys = [names.get(name, name) for name in saved]
        state = self._fill_mapping([node[0], keys, *node[2:]], places, path)
        if keys != node[1] and hasattr(places, "_metadata") and hasattr(state, "_metadata"):
            state._metadata = places._metadata
        return state

    def _optimizer_places(self, node: list[Any], optimizer: torch.optim.Optimizer, path: Path) -> dict[str, Any]:
        """A new optimizer has no state yet. What was saved in the shape of its parameter is sharded as that is."""
        places = optimizer.state_dict()
        parameters = _numbered_parameters(optimizer, places)
        states = {number: dict(state) for number, state in places["state"].items()}
        for number, state in self._items(self._items(node, path).get("state"), path).items():
            for name, item in self._items(state, path).items() if number in parameters else ():
                if tag_of(item) in ("tensor", "dtensor") and name not in states.setdefault(number, {}):
                    saved = sharded_of(item) if item[0] == "dtensor" else None
                    shape, dtype = (saved.shape, saved.dtype) if saved else self._shape_of(item[0])
                    if shape == parameters[number].shape and name != "step":
                        states[number][name] = torch.empty_like(parameters[number], dtype=dtype)
        return places | {"state": states}

    def _items(self, node: Any, path: Path) -> dict[Any, Any]:
        return dict(zip(self.keys(node[1], path), node[2], strict=True)) if tag_of(node) in MAPPINGS else {}

    def _note_unfilled(self, own: Any, path: Path) -> None:
        if not self._is_in_object and _is_live(own):
            self.unfilled.append(path)


def only_keys(node: Any, wanted: Container[Any]) -> Any:
    """The part of a saved dict whose keys are wanted. Any other value has no such part."""
    tag, keys, items, *rest = node if tag_of(node) in MAPPINGS else ("dict", [], [], None)
    pairs = [(key, item) for key, item in zip(keys, items, strict=True) if type(key) is list or key in wanted]
    return [tag, [key for key, _ in pairs], [item for _, item in pairs], *rest]


def _place_in(own: Mapping[Any, Any], key: Any, node: Any) -> Any:
    if key not in own and isinstance(own, defaultdict) and own.default_factory and _has_lost_factory(node):
        return own.default_factory()
    return own.get(key)


def _has_lost_factory(node: Any) -> bool:
    return tag_of(node) == "dict" and node[4:] == [""]


def _fit_dtype(own: torch.Tensor, saved: torch.Tensor, path: Path) -> None:
    """A start value, such as `torch.tensor(0)`, takes the saved dtype. Others may share their memory with a model."""
    if own.dim() == 0 or own.is_floating_point() != saved.is_floating_point():
        own.data = torch.empty_like(own, dtype=saved.dtype)
    elif not torch.isclose(saved.to(own.dtype).to(saved.dtype), saved, rtol=0, atol=0, equal_nan=True).all():
        raise ValueError(
            f"{path_text(path)} was saved as {saved.dtype}, and the {own.dtype} of `into` would change its values: "
            "give it the saved dtype, or put the module that it belongs to in the state."
        )


def _load_without_casts(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """torch casts a state to its parameter's dtype, which rounds the float32 moments that some keep for bfloat16."""
    optimizer.load_state_dict(state)
    for number, parameter in _numbered_parameters(optimizer, state).items():
        loaded = optimizer.state.get(parameter, {})
        for name, saved in state["state"].get(number, {}).items():
            if isinstance(saved, torch.Tensor) and getattr(loaded.get(name), "dtype", saved.dtype) != saved.dtype:
                loaded[name] = saved.to(loaded[name].device)


def _numbered_parameters(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[Any, torch.Tensor]:
    numbers = (number for group in state["param_groups"] for number in group["params"])
    return dict(zip(numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=True))


def _needs_places(node: Any) -> bool:
    """Whether it holds a tensor, or a defaultdict whose factory only the live one has."""
    tag = tag_of(node)
    if tag == "instance":
        return any(map(_needs_places, [node[2], *node[4]]))
    items = node[2] if tag in MAPPINGS else node[1] if tag in SEQUENCES else ()
    return tag in _TENSOR_TAGS or _has_lost_factory(node) or any(map(_needs_places, items))


def _is_live(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple) and not classes.is_stateful(value):
        return any(map(_is_live, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor) or classes.is_stateful(value)
