"""Asks an etcd member whether it has a quorum."""

from __future__ import annotations

import json
import os
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from ..config import Endpoint

_CA, _CERT, _KEY = (f"FLYTE_ELASTIC_ETCD_{name}" for name in ("CA_CERT", "CERT", "KEY"))


def trouble(member: Endpoint, timeout: float) -> str | None:
    """None for a healthy member."""
    ca, cert, key = (os.environ.get(name) or None for name in (_CA, _CERT, _KEY))
    connection = HTTPConnection(member.host, member.port, timeout=timeout)
    if member.scheme == "https" or ca or cert:
        try:
            context = ssl.create_default_context(cafile=ca)
            if cert:
                context.load_cert_chain(cert, key)
        except OSError as error:
            return f"cannot load the files in {_CA}, {_CERT} and {_KEY}: {error}"
        connection = HTTPSConnection(member.host, member.port, timeout=timeout, context=context)
    try:
        with closing(connection):
            connection.request("GET", "/health")
            answer = json.loads(connection.getresponse().read(65536))
        return None if answer["health"] == "true" else f"unhealthy: {answer.get('reason') or 'it may have no quorum'}"
    except OSError as error:
        return str(error)
    except (HTTPException, KeyError, TypeError, ValueError):
        return "its answer is not etcd's"
