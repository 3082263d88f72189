"""Asks an etcd member whether it has a quorum."""

from __future__ import annotations

import json
import os
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from ..config import Endpoint
from .etcd_credentials import CredentialsError, EtcdCredentials


def trouble(member: Endpoint, timeout: float) -> str | None:
    """None for a healthy member."""
    connection = HTTPConnection(member.host, member.port, timeout=timeout)
    try:
        credentials = EtcdCredentials.parse(os.environ, {}).for_endpoint(member)
        if credentials.tls:
            connection = HTTPSConnection(member.host, member.port, timeout=timeout, context=credentials.ssl_context())
    except CredentialsError as error:
        return str(error)
    except OSError as error:
        return f"cannot load the files in FLYTE_ELASTIC_ETCD_CA_CERT, _CERT and _KEY: {error}"
    try:
        with closing(connection):
            connection.request("GET", "/health")
            answer = json.loads(connection.getresponse().read(65536))
        return None if answer["health"] == "true" else f"unhealthy: {answer.get('reason') or 'it may have no quorum'}"
    except OSError as error:
        return str(error)
    except (HTTPException, KeyError, TypeError, ValueError):
        return "its answer is not etcd's"
