"""A user's own rendezvous handler: torch's dynamic one, meeting in a file."""

import os
import tempfile

from torch.distributed import FileStore
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler


class FileBackend(C10dRendezvousBackend):
    name = "shared-file"


def create(parameters):
    store = FileStore(os.path.join(parameters.get("folder", tempfile.gettempdir()), "rendezvous"))
    return create_handler(store, FileBackend(store, parameters.run_id), parameters)


rendezvous_handler_registry.register("shared-file", create)
