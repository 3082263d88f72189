"""The `torchrun.handlers` entry point.

Every torch program loads this while torch's rendezvous package is half imported, so it imports nothing.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters


def etcd_v3() -> "Callable[[RendezvousParameters], RendezvousHandler]":
    return _create_handler


def _create_handler(parameters: "RendezvousParameters") -> "RendezvousHandler":
    from .engine.rendezvous.handler import handler_for_torchrun

    return handler_for_torchrun(parameters)
