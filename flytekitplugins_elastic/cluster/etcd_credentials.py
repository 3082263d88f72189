"""How to log in to etcd. It comes from variables and files, so that no secret is stored with the task."""

from __future__ import annotations

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config import Endpoint

LOGIN_VARIABLES = "FLYTE_ELASTIC_ETCD_USER and FLYTE_ELASTIC_ETCD_PASSWORD"


class CredentialsError(Exception):
    pass


@dataclass(frozen=True)
class EtcdCredentials:
    tls: bool = False
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password_file: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, env: Mapping[str, str], configs: Mapping[str, Any]) -> EtcdCredentials:
        def setting(variable: str, key: str) -> str | None:
            return env.get(f"FLYTE_ELASTIC_ETCD_{variable}") or configs.get(key)

        ca_cert, cert = setting("CA_CERT", "ca_cert"), setting("CERT", "ssl_cert")
        return cls(
            tls=configs.get("protocol") == "https" or bool(ca_cert or cert),
            ca_cert=ca_cert,
            cert=cert,
            key=setting("KEY", "ssl_cert_key"),
            user=setting("USER", "user"),
            password_file=setting("PASSWORD_FILE", "password_file"),
            password=env.get("FLYTE_ELASTIC_ETCD_PASSWORD") or None,
        )

    def for_endpoint(self, endpoint: Endpoint) -> EtcdCredentials:
        """To be called for each connection, since the files are rotated."""
        if endpoint.scheme == "http":
            return EtcdCredentials()
        tls, password = self.tls or endpoint.scheme == "https", self.password
        if not password and self.password_file:
            password = read_credential(self.password_file).decode().strip()
        if bool(self.cert) != bool(self.key):
            raise CredentialsError("a client certificate needs its key: set FLYTE_ELASTIC_ETCD_CERT and _KEY")
        if bool(self.user) != bool(password) or (self.user and not tls):
            raise CredentialsError(f"a password login needs TLS, and both {LOGIN_VARIABLES}")
        return replace(self, tls=tls, password=password or None)

    def ssl_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_cert)
        if self.cert:
            context.load_cert_chain(self.cert, self.key)
        return context


def read_credential(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CredentialsError(f"cannot read the etcd credential {path}: {error.strerror}") from None
