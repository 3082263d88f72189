"""A standby enters a collective only once all of its peers have come to it.

A peer may pause on its way there for days. Inside the collective a time-out would run meanwhile, and NCCL's kernel
would spin on the GPU that training uses.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from .spies import Observer, SpiedCall

POLL_INTERVALS = 0.001, 0.1
_C10D = "torch._C._distributed_c10d"
_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|(monitored_)?barrier|split)")
_ANY_HAS_PAUSED = "standby/paused"
_PEER_HAS_PAUSED = "where it waits for a rank that has paused"


class PeerGuard:
    def __init__(self, pause: Callable[[str], None], lifted: threading.Event) -> None:
        self._pause, self._lifted = pause, lifted
        self._host, self._port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", 0))
        self._is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
        self._meetings: Counter[str] = Counter()

    def calls(self) -> Iterator[tuple[str, str, Observer]]:
        """The arguments of `Spies.on`, once torch is loaded."""
        for name in filter(_COLLECTIVE.match, dir(sys.modules[_C10D].ProcessGroup)):
            yield _C10D, f"ProcessGroup.{name}", lambda call: self._meet_in(call.args[0])
        for name in ("_verify_params_across_processes", "_broadcast_coalesced"):  # DDP's, which stay in C++.
            yield _C10D, name, lambda call: self._meet_in(call.get(0, "process_group"))
        yield "torch.distributed.distributed_c10d", "_new_process_group_helper", self._make_group
        yield _C10D, "TCPStore.__init__", self._connect
        for name in ("get", "wait"):
            yield _C10D, f"Store.{name}", self._wait_for_keys
        # Who takes part in these cannot be told, and set-up rarely needs them.
        for module, path in (
            *((_C10D, f"ProcessGroup.{name}") for name in ("send", "recv", "recv_anysource")),
            *(
                ("torch.distributed._functional_collectives", name)
                for name in ("_resolve_group", "_resolve_group_name")
            ),
            ("torch.nn.parallel", "DistributedDataParallel.forward"),
        ):
            yield module, path, lambda _: self._pause("before it exchanges tensors with other ranks")

    def tell_of_pause(self) -> None:
        """A rank that has yet to import torch tells nobody, and its peers wait for it all the same."""
        if not self._is_alone and hasattr(sys.modules.get("torch.distributed"), "TCPStore"):
            self._store.set(_ANY_HAS_PAUSED, "")

    @cached_property
    def _store(self) -> Any:
        return sys.modules[_C10D].TCPStore(self._host, self._port)

    def _connect(self, call: SpiedCall) -> None:
        if (port := call.get(2, "port")) != self._port:  # A fixed port would be that of the workers that train.
            self._pause(f"before it uses a store on port {port}")

    def _make_group(self, call: SpiedCall) -> None:
        if call.get(1, "group_rank") is not None:
            self._meet(call.get(5, "group_name"), call.get(0, "group_size"))

    def _meet_in(self, group: Any) -> None:
        self._meet(group.group_name, group.size())

    def _meet(self, group: str, size: int) -> None:
        if size > 1:
            self._meetings[group] += 1
            key = f"standby/{group}/{self._meetings[group]}"
            self._store.add(key, 1)
            self._wait_until(lambda: self._store.add(key, 0) >= size)

    def _wait_for_keys(self, call: SpiedCall) -> None:
        store, keys = call.args[0], call.get(1, "keys", [])
        if not self._is_alone:
            self._wait_until(lambda: store.check(keys if isinstance(keys, list) else [keys]))

    def _wait_until(self, is_there: Callable[[], bool]) -> None:
        interval, longest = POLL_INTERVALS
        while not is_there() and not self._lifted.wait(interval):
            if self._store.check([_ANY_HAS_PAUSED]) and not is_there():
                self._pause(_PEER_HAS_PAUSED)
            interval = min(1.2 * interval, longest)
