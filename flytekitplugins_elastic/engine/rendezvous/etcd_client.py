"""The only module that knows the etcd client: one connection to one member, with errors that say what is wrong.

The client is etcd-sdk-python. The better-known `etcd3` cannot be imported beside flytekit's protobuf.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import pyetcd
from pyetcd.events import DeleteEvent
from pyetcd.exceptions import Etcd3Exception

from ...config import Endpoint

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new connection inherits the back-off of the last.
)
_LOGIN_FIX = "FLYTE_ELASTIC_ETCD_USER and FLYTE_ELASTIC_ETCD_PASSWORD"
_REFUSALS = {
    "authentication failed": f"etcd refused the user name or password: check {_LOGIN_FIX}",
    "authentication is not enabled": f"etcd has no password login: unset {_LOGIN_FIX}",
    "user name is empty": f"etcd wants a user name and password, over TLS: set {_LOGIN_FIX}",
    "permission denied": "this etcd user may not read and write the job's keys: grant it rdzv_configs['etcd_prefix']",
}


class EtcdError(Exception):
    def __init__(self, why: str, hopeless: bool = False) -> None:
        super().__init__(why)
        self.hopeless = hopeless


@dataclass(frozen=True)
class Change:
    key: str
    value: bytes | None


@dataclass(frozen=True)
class Credentials:
    """From files and variables, so that no secret is stored with the task."""

    tls: bool = False
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def find(cls, endpoint: Endpoint, configs: Mapping[str, Any]) -> Credentials:
        """Read for each connection, since secrets are rotated."""
        if endpoint.scheme == "http":
            return cls()

        def setting(variable: str, key: str) -> str | None:
            return os.environ.get(f"FLYTE_ELASTIC_ETCD_{variable}") or configs.get(key)

        ca_cert, cert, key = setting("CA_CERT", "ca_cert"), setting("CERT", "ssl_cert"), setting("KEY", "ssl_cert_key")
        user, password = setting("USER", "user"), os.environ.get("FLYTE_ELASTIC_ETCD_PASSWORD")
        if not password and (password_file := setting("PASSWORD_FILE", "password_file")):
            password = _read(password_file).decode().strip()
        tls = "https" in (endpoint.scheme, configs.get("protocol")) or bool(ca_cert or cert)
        if bool(cert) != bool(key):
            raise EtcdError("a client certificate needs its key: set FLYTE_ELASTIC_ETCD_CERT and _KEY", hopeless=True)
        if bool(user) != bool(password) or (user and not tls):
            raise EtcdError(f"a password login needs TLS, and both {_LOGIN_FIX}", hopeless=True)
        return cls(tls, ca_cert, cert, key, user, password or None)


class Connection:
    """After an `EtcdError` it is of no more use. A new one logs in again, which renews the token."""

    def __init__(self, endpoint: Endpoint, credentials: Credentials, timeout: float) -> None:
        self.requests = 0
        self._endpoint, self._credentials, self._timeout = endpoint, credentials, timeout
        files = (credentials.ca_cert, credentials.key, credentials.cert)
        tls = grpc.ssl_channel_credentials(*(path and _read(path) for path in files)) if credentials.tls else None
        host = str(endpoint).rpartition(":")[0]
        self._member = pyetcd.Endpoint(host, endpoint.port, credentials.tls, tls, opts=_CHANNEL_OPTIONS)
        try:
            with self._request():
                self._client = pyetcd.MultiEndpointEtcd3Client(
                    [self._member], timeout, credentials.user, credentials.password
                )
        except EtcdError:
            self._member.close()
            raise

    def close(self) -> None:
        self._client.close()

    def grant(self, seconds: int) -> int:
        with self._request():
            return int(self._client.lease(seconds).id)

    def renew(self, lease: int) -> bool:
        """Tells whether the lease was still there."""
        with self._request():
            return all(answer.TTL > 0 for answer in list(self._client.refresh_lease(lease)))

    def revoke(self, lease: int) -> None:
        with self._request():
            self._client.revoke_lease(lease)

    def put(self, key: str, value: bytes, lease: int, only_if: Change | None = None) -> bool:
        """A transaction. `only_if` gives the value that some key must have, or None for no value."""
        steps, conditions = self._client.transactions, []
        if only_if:
            absent = only_if.value is None
            conditions.append(steps.version(only_if.key) == 0 if absent else steps.value(only_if.key) == only_if.value)
        with self._request():
            return bool(self._client.transaction(conditions, [steps.put(key, value, lease=lease)], [])[0])

    def follow(self, prefix: str, listener: Callable[[Change | EtcdError], object]) -> dict[str, bytes]:
        """Gives the keys under `prefix`, and sends `listener` every later change, or an error if it misses one."""

        def relay(response: Any) -> None:
            if response is None or isinstance(response, Exception):
                listener(EtcdError(f"the watch on etcd at {self._endpoint} ended"))
                return
            for event in response.events:
                listener(Change(event.key.decode(), None if isinstance(event, DeleteEvent) else event.value))

        with self._request():
            present = self._client.get_prefix_response(prefix)
        with self._request():
            self._client.add_watch_prefix_callback(prefix, relay, start_revision=present.header.revision + 1)
        return {pair.key.decode(): pair.value for pair in present.kvs}

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        self.requests += 1
        try:
            yield
        except (grpc.RpcError, Etcd3Exception, ValueError) as error:
            # The client replaces some gRPC errors with its own, which say nothing.
            call: Any = error if isinstance(error, grpc.RpcError) else error.__context__
            raise self._explain(call if isinstance(call, grpc.RpcError) else None) from None

    def _explain(self, call: Any) -> EtcdError:
        details = str(call.details()) if call else "no answer"
        for sign, why in _REFUSALS.items():
            if sign in details:
                return EtcdError(why, hopeless=True)
        if call and call.code() is grpc.StatusCode.UNAVAILABLE and not details.startswith("etcdserver"):
            return self._diagnose()
        return EtcdError(f"etcd at {self._endpoint}: {details}")

    def _diagnose(self) -> EtcdError:
        """gRPC calls every one of these "unavailable"."""
        endpoint, credentials = self._endpoint, self._credentials
        try:
            with socket.create_connection((endpoint.host, endpoint.port), self._timeout) as connection:
                if not credentials.tls:
                    return EtcdError(
                        f"etcd at {endpoint} closed the connection: if it uses TLS, write https://{endpoint}"
                    )
                context = ssl.create_default_context(cafile=credentials.ca_cert)
                if credentials.cert:
                    context.load_cert_chain(credentials.cert, credentials.key)
                secured = context.wrap_socket(connection, server_hostname=endpoint.host)
                with secured, contextlib.suppress(TimeoutError):
                    secured.recv(1)  # TLS 1.3 refuses a client only after the handshake.
        except ssl.SSLCertVerificationError as error:
            why = f"the certificate of etcd at {endpoint} is not trusted ({error.verify_message})"
            return EtcdError(f"{why}: check FLYTE_ELASTIC_ETCD_CA_CERT and the address", hopeless=True)
        except ssl.SSLError as error:
            if re.search("CERTIFICATE|UNKNOWN_CA|KEY_VALUES", str(error)):
                why = f"etcd at {endpoint} refused this client's certificate"
                return EtcdError(f"{why}: check FLYTE_ELASTIC_ETCD_CERT and _KEY", hopeless=True)
            return EtcdError(f"no TLS with etcd at {endpoint} ({error.reason}): check the address and the certificates")
        except OSError as error:
            return EtcdError(f"cannot reach etcd at the address {endpoint}: {error.strerror or error}")
        return EtcdError(f"etcd at {endpoint} is unavailable")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise EtcdError(f"cannot read the etcd credential {path}: {error.strerror}", hopeless=True) from None
