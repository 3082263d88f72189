"""Workers' output as torchrun's flags direct it."""

from __future__ import annotations

import argparse
import errno
import os
import re
import socket
import string
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..config import parse_count
from ..engine.output import Output, Route, Routes, WorkerPlace
from ..engine.spec import NodeSetupError

_PREFIX = "[${role_name}${local_rank}]:"
_EVERY_RANK = -1
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EROFS)


@dataclass(frozen=True)
class TorchrunOutput(Output):
    run_folder: str = ""
    redirects: Mapping[int, int] = field(default_factory=dict)
    tee: Mapping[int, int] = field(default_factory=dict)
    """Both give, for a local rank, 1 for stdout plus 2 for stderr."""
    local_ranks: frozenset[int] = frozenset()
    prefix: str = ""

    @classmethod
    def parse(cls, flags: argparse.Namespace, job_id: str) -> TorchrunOutput:
        redirects, tee = _streams("--redirects", flags.redirects), _streams("--tee", flags.tee)
        listed = filter(None, flags.local_ranks_filter.split(","))
        local_ranks = frozenset(parse_count("--local-ranks-filter", rank) for rank in listed)
        folder = ""
        if any([*redirects.values(), *tee.values()]) and flags.log_dir != os.devnull:
            try:
                os.makedirs(flags.log_dir or tempfile.gettempdir(), exist_ok=True)
                folder = os.path.abspath(tempfile.mkdtemp(prefix=f"{job_id.replace('/', '-')}_", dir=flags.log_dir))
            except OSError as error:
                kind = NodeSetupError if error.errno in _DISK_TROUBLE else ValueError
                raise kind(f"--log-dir={flags.log_dir!r} cannot be written: {error.strerror}.") from None
        template = string.Template(os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _PREFIX)
        prefix = template.safe_substitute(role_name=flags.role, hostname=socket.gethostname())
        return cls(run_folder=folder, redirects=redirects, tee=tee, local_ranks=local_ranks, prefix=prefix)

    @property
    def uri(self) -> str | None:
        return self.run_folder or None

    def routes(self, place: WorkerPlace) -> Routes:
        redirects, tee = (each.get(place.local_rank, each.get(_EVERY_RANK, 0)) for each in (self.redirects, self.tee))
        is_listed = place.local_rank in self.local_ranks or not self.local_ranks
        prefix = string.Template(self.prefix).safe_substitute(local_rank=place.local_rank, rank=place.rank)

        def route(name: str, bit: int) -> Route:
            # A round that spends no restart goes on in the same file.
            file = os.path.join(self.run_folder, f"attempt_{place.restarts}", str(place.local_rank), f"{name}.log")
            return Route(
                is_shown=is_listed and bool(tee & bit or not redirects & bit),
                prefix=prefix if tee & bit else "" if place.world_size > 1 else None,
                file=file if self.run_folder and (redirects | tee) & bit else None,
                is_bounded=False,
            )

        return Routes(route("stdout", 1), route("stderr", 2))


def _streams(flag: str, text: str) -> dict[int, int]:
    if re.fullmatch(r"[0-3]", text):
        return {_EVERY_RANK: int(text)}
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise ValueError(
            f"{flag}={text!r} is not valid: use 0, 1, 2 or 3, or such a number for each local rank, as 0:1,1:3."
        )
    return {int(rank): int(streams) for rank, streams in (pair.split(":") for pair in text.split(","))}
