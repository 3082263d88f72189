"""A three-member etcd on loopback, as the tests start it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.servers import Etcd


@contextlib.contextmanager
def etcd_endpoints() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, Etcd(Path(folder), members=3) as etcd:
        yield ",".join(etcd.endpoints)
