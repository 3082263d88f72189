"""Reads the variables with which the operator, or a person, starts one node of a job."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..config import Endpoint, NodeRange, parse_count, parse_nproc

DEFAULT_MASTER_PORT = "29500"


@dataclass(frozen=True)
class OperatorEnvironment:
    """torchrun's `PET_*` variables. None stands for one that is not set."""

    nodes: NodeRange | None
    nproc: int | str | None
    max_restarts: int | None
    backend: str | None
    endpoint: str | None
    master: str | None
    """`PET_MASTER_ADDR` and `PET_MASTER_PORT`, which static launchers give."""
    rdzv_id: str | None
    rdzv_configs: dict[str, str]
    local_addr: str | None
    node_rank: int | None
    pod_name: str | None
    pod_number: int | None

    @classmethod
    def read(cls, env: Mapping[str, str], hostname: str) -> OperatorEnvironment | None:
        pet = {name.removeprefix("PET_"): value for name, value in env.items() if name.startswith("PET_") and value}
        if not pet.keys() & {"NNODES", "RDZV_ENDPOINT", "MASTER_ADDR"}:
            return None
        # The operator gives no PET_NODE_RANK. It names its pods JOB-worker-N.
        pod = re.fullmatch(r".+-worker-(\d+)", env.get("_F_WN") or env.get("_F_PN") or hostname)
        port = parse_count("PET_MASTER_PORT", pet.get("MASTER_PORT", DEFAULT_MASTER_PORT), least=1)
        pairs = (pair.partition("=") for pair in pet.get("RDZV_CONF", "").split(",") if pair.strip())
        return cls(
            nodes=NodeRange.parse(pet["NNODES"], "PET_NNODES") if "NNODES" in pet else None,
            nproc=parse_nproc(pet["NPROC_PER_NODE"], "PET_NPROC_PER_NODE") if "NPROC_PER_NODE" in pet else None,
            max_restarts=parse_count("PET_MAX_RESTARTS", pet["MAX_RESTARTS"]) if "MAX_RESTARTS" in pet else None,
            backend=pet.get("RDZV_BACKEND"),
            endpoint=pet.get("RDZV_ENDPOINT"),
            master=str(Endpoint(pet["MASTER_ADDR"].strip("[]"), port)) if "MASTER_ADDR" in pet else None,
            rdzv_id=pet.get("RDZV_ID"),
            rdzv_configs={key.strip(): value.strip() for key, _, value in pairs},
            local_addr=pet.get("LOCAL_ADDR"),
            node_rank=parse_count("PET_NODE_RANK", pet["NODE_RANK"]) if "NODE_RANK" in pet else None,
            pod_name=pod[0] if pod else None,
            pod_number=int(pod[1]) if pod else None,
        )
