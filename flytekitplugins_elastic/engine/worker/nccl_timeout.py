"""Changes the default time-out of NCCL's process groups, for which torch has no setting."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

_LIBRARY_DEFAULTS = timedelta(minutes=10), timedelta(minutes=30)
"""Accelerate passes the first. Transformers and Lightning pass the second, as torch does if no backend is named."""


def set_default_nccl_timeout(default: timedelta) -> None:
    from torch.distributed import constants, distributed_c10d

    c10d: Any = distributed_c10d
    make_group = c10d._new_process_group_helper

    def with_default(size: int, rank: int, ranks: Any, backend: Any, *args: Any, **options: Any) -> Any:
        backends = c10d.BackendConfig(backend).get_device_backend_map().values()
        if "nccl" in backends and options.get("timeout") in _LIBRARY_DEFAULTS:
            options["timeout"] = default
        return make_group(size, rank, ranks, backend, *args, **options)

    c10d._new_process_group_helper = with_default
    for module in (constants, distributed_c10d):  # For `split_group`. The second has its own name for the value.
        vars(module)["default_pg_nccl_timeout"] = default
