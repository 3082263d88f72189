"""What a warm process takes from the process that starts it, and can never change for its forks."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..worker.warm import Readiness

# Native code reads these as it loads, where the warm process cannot see it.
_READ_BY_NATIVE_CODE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ATEN_", "MALLOC_", "LD_", "DYLD_"),
    *("TORCH", "PYTORCH_", "C10_", "GLOG_", "GRPC_", "SSL_", "OPENSSL_", "PYTHON", "LC_", "LANG", "TZ"),
)
_NOT_SETTINGS = {"KMP_INIT_AT_FORK", "KMP_DUPLICATE_LIB_OK", "PYTEST_CURRENT_TEST"}
"""scikit-learn and joblib set the first two at import, and pytest the last for each test."""
_STATUS_FIELDS = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed")


@dataclass(frozen=True)
class StartConditions:
    required: list[str]
    preload: list[str]
    env: dict[str, str]
    attributes: dict[str, str]

    @classmethod
    def of(
        cls, method: str, libraries: Sequence[str], preload: Sequence[str], env: Mapping[str, str]
    ) -> StartConditions:
        """Those of a warm process that this thread would start now."""
        # torch goes first: its import inspects every module, and so would load those that a front end has put off.
        required = ["torch", "torch._dynamo", *libraries] if method == "warm" else []
        return cls(required, list(preload), dict(env), _process_attributes())

    def agree(self, wanted: StartConditions, readiness: Readiness | None) -> bool:
        """Whether a new warm process would be the same. Until this one is ready, any variable may matter."""
        if (self.required, self.preload, self.attributes) != (wanted.required, wanted.preload, wanted.attributes):
            return False
        if readiness is None:
            return self.env == wanted.env
        native = (name for name in {*wanted.env, *self.env} if name.startswith(_READ_BY_NATIVE_CODE))
        after_imports = self.env | readiness.variables_set
        return all(
            wanted.env.get(name) in (self.env.get(name), after_imports.get(name))
            for name in {*native, *readiness.variables_read} - _NOT_SETTINGS
        )


def _process_attributes() -> dict[str, str]:
    limits = {name: number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
    attributes = {name: str(resource.getrlimit(number)) for name, number in limits.items()}
    attributes["priority"] = str(os.getpriority(os.PRIO_PROCESS, 0))
    with contextlib.suppress(OSError):  # No call reads the umask without setting it.
        for line in Path("/proc/thread-self/status").read_text(errors="replace").splitlines():
            field, _, value = line.partition(":")
            if field in _STATUS_FIELDS:
                attributes[field] = value
    return attributes
