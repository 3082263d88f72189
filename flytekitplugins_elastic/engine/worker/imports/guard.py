"""When a program imports a library that is loaded already, repeats what the import does with variables and draws."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from . import draws
from .footprint import PER_WORKER, Footprint, Variables, closures, lineage, owners

_OUR_PACKAGE = __name__.partition(".")[0]
ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
"""With it, `cuda.is_available()` gives the same answer without starting CUDA. Many libraries ask at import."""
_HARMLESS = {ASK_NVML, "PYTEST_CURRENT_TEST"}


class ImportGuard:
    """A listener for the import hook. The warm process builds it, so that a worker has little left to do."""

    def __init__(self, footprints: Sequence[Footprint] = ()) -> None:
        self.on_mismatch: Callable[[str, str], None] = lambda variable, library: None
        self._footprints = list(footprints)
        self._unmet = sum(
            1 << i for i, each in enumerate(footprints) if each.reads or each.sets or each.native_prefixes
        )
        masks, owner = closures(footprints), owners(footprints)
        self._masks = {module: masks[index] for module, index in owner.items()}
        self._undrawn = {module: 1 << owner[module] for module in draws.taken_back if module in owner}
        self._set_by_imports: Variables = {name: value for each in footprints for name, value in each.sets.items()}

    def __call__(self, module: str, names: Sequence[str], importer: str) -> None:
        mask = self._masks.get(module)
        if mask is None:
            mask = next((self._masks[name] for name in lineage(module) if name in self._masks), 0)
        for name in names:
            mask |= self._masks.get(f"{module}.{name}", 0)
        for drawer, bit in tuple(self._undrawn.items()):  # Also for our own imports, as in a new interpreter.
            if mask & bit and self._undrawn.pop(drawer, 0):
                draws.repeat(drawer)
        if (due := mask & self._unmet) and not importer.startswith(_OUR_PACKAGE):
            self._unmet ^= due
            for index, footprint in enumerate(self._footprints):
                if due >> index & 1:
                    self._meet(footprint)

    def _meet(self, footprint: Footprint) -> None:
        native = filter(footprint.reads_natively, os.environ) if footprint.native_prefixes else ()
        for name in sorted({*footprint.reads, *native} - _HARMLESS):
            read = footprint.reads.get(name)
            if read is None and name in PER_WORKER:  # Only torch and the front end may read them in a shared process.
                continue
            # The caller has passed on what its own import of the same library set.
            if os.environ.get(name) not in (read, self._set_by_imports.get(name, read)):
                self.on_mismatch(name, footprint.module)
        apply(footprint.sets)


def apply(changes: Variables) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
