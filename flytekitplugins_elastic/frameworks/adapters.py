"""A PEFT model without the frozen weights that `from_pretrained` brings back at every start."""

from __future__ import annotations

from typing import Any

import torch
import xxhash
from torch import nn

from ..checkpoint.client.fingerprint import checksum
from ..checkpoint.format import cow
from ..checkpoint.format.modules import bare_name, meet, unwrap

_SAMPLE = 1024


def savable(model: nn.Module) -> Any:
    """The model itself, unless it is such a one."""
    bare: Any = unwrap(model)
    is_pretrained = hasattr(bare, "peft_config") and bool(getattr(getattr(bare, "config", None), "name_or_path", None))
    is_sharded = any(hasattr(module, "reshard") or hasattr(module, "device_mesh") for module in model.modules())
    return Adapters(bare) if is_pretrained and not is_sharded else model


class Adapters:
    def __init__(self, model: nn.Module) -> None:
        self._model = meet(model)
        frozen = {bare_name(name): weight.data for name, weight in model.named_parameters() if not weight.requires_grad}
        self._frozen = {name: sampled_digest(weight) for name, weight in frozen.items()}
        self._checksums = {name: checksum(weight) for name, weight in frozen.items()}
        self._marks = {name: cow.mark(weight) for name, weight in frozen.items()}

    def state_dict(self) -> dict[str, Any]:
        tensors: dict[str, torch.Tensor] = {bare_name(name): tensor for name, tensor in self._model.named_parameters()}
        for name in [name for name in self._frozen if self._has_changed(name, tensors[name])]:
            del self._frozen[name]
        tensors |= {bare_name(name): tensor for name, tensor in self._model.named_buffers()}
        kept = {name: tensor.detach() for name, tensor in tensors.items() if name not in self._frozen}
        return {"tensors": kept, "frozen": self._frozen}

    def _has_changed(self, name: str, weight: torch.Tensor) -> bool:
        """It may be trained from now on, or have had an adapter merged into it."""
        if weight.requires_grad or cow.has_mark(weight.data, self._marks[name]):
            return weight.requires_grad
        self._marks[name] = cow.mark(weight.data)
        return checksum(weight.data) != self._checksums[name]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, digest in state["frozen"].items():
            if self._frozen.get(name) != digest:
                raise ValueError(
                    f"the frozen weight {name} is not the one that the adapters were trained on. "
                    "Load the same revision of the model, and call set_seed before any weights are drawn."
                )
        own = {
            bare_name(name): tensor for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers())
        }
        if different := own.keys() ^ {*state["tensors"], *state["frozen"]}:
            raise ValueError(f"only one of the two models has {min(different)}")
        for name, saved in state["tensors"].items():
            if saved.shape != own[name].shape:
                raise ValueError(f"{name} was saved with shape {tuple(saved.shape)}")
            own[name].detach().copy_(saved)
        self._frozen = dict(state["frozen"])


def sampled_digest(weight: torch.Tensor) -> str:
    """Of an even sample and of the end, where new tokens go. It is the same on any device."""
    flat = weight.detach().flatten()
    sample = torch.cat([flat[:: len(flat) // _SAMPLE | 1], flat[-_SAMPLE:]])
    return xxhash.xxh3_64_hexdigest(sample.cpu().view(torch.uint8).numpy().tobytes())
