"""A PEFT model without the frozen weights that `from_pretrained` brings back at every start."""

from __future__ import annotations

from typing import Any

import torch
import xxhash
from torch import nn

from ..checkpoint.client.changes import ChangeDetector, Sighting, block_at, block_rows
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
        self._checksums = {
            (name, row): checksum(block_at(weight, row))
            for name, weight in frozen.items()
            for row in block_rows(weight)
        }
        self._sightings = {name: Sighting(cow.mark(weight)) for name, weight in frozen.items()}
        self._detector = ChangeDetector[str]()
        self._detector.changed(frozen, self._sightings, self._is_same)

    def state_dict(self) -> dict[str, Any]:
        tensors: dict[str, torch.Tensor] = {bare_name(name): tensor for name, tensor in self._model.named_parameters()}
        # A weight may be trained from now on, or have had an adapter merged into it.
        untrained = {name: tensors[name].data for name in self._frozen if not tensors[name].requires_grad}
        changed = self._detector.changed(untrained, self._sightings, self._is_same)
        self._frozen = {name: self._frozen[name] for name in untrained if name not in changed}
        tensors |= {bare_name(name): tensor for name, tensor in self._model.named_buffers()}
        kept = {name: tensor.detach() for name, tensor in tensors.items() if name not in self._frozen}
        return {"tensors": kept, "frozen": self._frozen}

    def _is_same(self, name: str, row: int, block: torch.Tensor) -> bool:
        return checksum(block) == self._checksums.get((name, row))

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
