"""The options of flyteplugins-pytorch, in its order and with its defaults, and then ours."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from .. import config
from ..config import CleanPodPolicy, RestartPolicy, RunPolicy, check_bool, parse_count

COLLECTIVE_TIMEOUT = "FLYTE_NCCL_COLLECTIVE_TIMEOUT_SEC"


@dataclass
class Elastic:
    """Runs a task's function in every worker of a torch elastic job. `config.Elastic` describes the shared options."""

    nnodes: int | str = 1
    nproc_per_node: int | str = 1
    rdzv_backend: str = "c10d"
    run_policy: RunPolicy | None = None
    """Its `clean_pod_policy` may also be a text: "None", "Running" or "all"."""
    monitor_interval: float = 3
    max_restarts: int = 3
    rdzv_configs: dict[str, Any] = field(default_factory=lambda: {"timeout": 900, "join_timeout": 900})
    nccl_heartbeat_timeout_sec: int | None = 300
    """How long NCCL's watchdog may itself be stuck before torch ends the worker."""
    nccl_async_error_handling: bool = False
    """Sets `TORCH_NCCL_ASYNC_ERROR_HANDLING=1`, under which a checkpoint may keep the result of a failed collective."""
    nccl_collective_timeout_sec: int | None = None
    """The default `timeout` of NCCL's process groups, also where a library passes its own default."""
    nccl_enable_monitoring: bool = True
    _: KW_ONLY
    start_method: str = "warm"
    increase_shared_mem: bool = True
    restart_policy: RestartPolicy = RestartPolicy.FAILURE
    rdzv_endpoint: str | Sequence[str] | None = None
    hang_timeout: float | None = None
    preload: Sequence[str] = ()
    log_ranks: Collection[int] | None = None
    checkpoint_path: str | os.PathLike[str] | None = None
    log_dir: str | os.PathLike[str] | None = None
    may_change: Sequence[str] = ()
    standby: bool = False

    def __post_init__(self) -> None:
        self.shared_options()
        self.variables()

    def shared_options(self) -> config.Elastic:
        options = {option.name: getattr(self, option.name) for option in fields(config.Elastic)}
        if isinstance(clean := getattr(self.run_policy, "clean_pod_policy", None), str):
            named: Any = CleanPodPolicy.__members__.get(clean.upper(), clean)
            options["run_policy"] = RunPolicy(**vars(self.run_policy) | {"clean_pod_policy": named})
        return config.Elastic(**options)

    def variables(self) -> dict[str, str]:
        seconds = {
            "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "nccl_heartbeat_timeout_sec",
            COLLECTIVE_TIMEOUT: "nccl_collective_timeout_sec",
        }
        for option in ("nccl_enable_monitoring", "nccl_async_error_handling"):
            check_bool(option, getattr(self, option))
        switches = {"TORCH_NCCL_ENABLE_MONITORING": "1" if self.nccl_enable_monitoring else "0"}
        if self.nccl_async_error_handling:
            switches["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        given = {name: option for name, option in seconds.items() if getattr(self, option) is not None}
        counts = {name: str(parse_count(option, getattr(self, option), least=1)) for name, option in given.items()}
        return counts | switches
