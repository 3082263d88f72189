"""What one import did, and which other imports it stands on."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

PER_ROUND = frozenset({"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"})
PER_WORKER = PER_ROUND | {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"),
    *("FLYTE_ELASTIC_AGENT_PID", "FLYTE_ELASTIC_MIN_NODES", "FLYTE_ELASTIC_MAX_NODES"),
}
"""The variables that the agent sets, and that a process which all workers share therefore lacks."""

_THREADS = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")
_READ_BY_NATIVE_CODE = {
    "torch": (*_THREADS, "ATEN_", "TORCH_", "PYTORCH_", "C10_", "GLOG_"),
    "grpc": ("GRPC_",),
    **dict.fromkeys(("numpy", "scipy", "sklearn"), _THREADS),
}
_READ_LATER = ("TORCH_NCCL_", "TORCH_HOME", "KMP_INIT_AT_FORK", "KMP_DUPLICATE_LIB_OK")

Variables = dict[str, str | None]
"""None stands for a variable that is not set."""


class Footprint(Struct, omit_defaults=True):
    """An import that led from one package into another. The imports that it made in turn have their own."""

    module: str
    names: tuple[str, ...] = ()
    changes: Variables = {}
    """How the environment then differed from the one that the process was given."""
    loads: list[str] = []
    needs: set[str] = set()
    reads: Variables = {}
    sets: Variables = {}
    native_prefixes: tuple[str, ...] = ()
    """It may have read any variable that starts so, out of Python's sight. `reads` has those that were set."""
    seconds: float = 0
    is_library: bool = True

    def reads_natively(self, variable: str) -> bool:
        return variable.startswith(self.native_prefixes) and not variable.startswith(_READ_LATER)

    def note_native_reads(self, env: Mapping[str, str]) -> None:
        self.native_prefixes = tuple(prefix for name in self.loads for prefix in _READ_BY_NATIVE_CODE.get(name, ()))
        if self.native_prefixes:
            self.reads |= {name: value for name, value in env.items() if self.reads_natively(name)}


def owners(footprints: Sequence[Footprint]) -> dict[str, int]:
    """Cython imports out of the hook's sight, so `secrets` would otherwise pass for a part of numpy."""
    return {
        module: index
        for index, footprint in enumerate(footprints)
        for module in footprint.loads
        if _is_standard(footprint.module) or not _is_standard(module)
    }


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def closures(footprints: Sequence[Footprint]) -> list[int]:
    """For each import, a bit mask of itself and all that it stands on."""
    owner = owners(footprints)
    needs = [
        {owner[name] for module in (footprint.module, *footprint.needs) for name in lineage(module) if name in owner}
        for footprint in footprints
    ]
    masks, before = [1 << index for index in range(len(footprints))], list[int]()
    while masks != before:  # Imports form cycles.
        before = list(masks)
        for index in reversed(range(len(masks))):
            for other in needs[index]:
                masks[index] |= masks[other]
    return masks


def lineage(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]
