"""The only module that knows the etcd client: one connection to one member, with errors that say what is wrong.

The client is etcd-sdk-python. The better-known `etcd3` cannot be imported beside flytekit's protobuf.
"""

from __future__ import annotations

import contextlib
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
import pyetcd
from pyetcd.events import DeleteEvent
from pyetcd.exceptions import Etcd3Exception

from ...cluster.etcd_credentials import LOGIN_VARIABLES, CredentialsError, EtcdCredentials, read_credential
from ...config import Endpoint

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # Or a new connection inherits the back-off of the last.
)
_REFUSALS = {
    "authentication failed": f"etcd refused the user name or password: check {LOGIN_VARIABLES}",
    "authentication is not enabled": f"etcd has no password login: unset {LOGIN_VARIABLES}",
    "user name is empty": f"etcd wants a user name and password, over TLS: set {LOGIN_VARIABLES}",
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


class Connection:
    """After an `EtcdError` it is of no more use. A new one logs in again, which renews the token."""

    def __init__(self, endpoint: Endpoint, credentials: EtcdCredentials, timeout: float) -> None:
        try:
            credentials = credentials.for_endpoint(endpoint)
            paths = (credentials.ca_cert, credentials.key, credentials.cert)
            files = [path and read_credential(path) for path in paths]
        except CredentialsError as error:
            raise EtcdError(str(error), hopeless=True) from None
        self.requests = 0
        self._endpoint, self._credentials, self._timeout = endpoint, credentials, timeout
        tls = grpc.ssl_channel_credentials(*files) if credentials.tls else None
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
                secured = credentials.ssl_context().wrap_socket(connection, server_hostname=endpoint.host)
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
