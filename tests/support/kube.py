"""A real kube-apiserver on loopback. No controller runs, so tests write the statuses that one would."""

import json
import os
import ssl
import subprocess
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from ipaddress import ip_address
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from servers import Etcd, Server, require, unused_port, wait_for

from flytekitplugins_elastic.cli import main

ROOT = Path(__file__).parents[2]
USERS = ("admin", "nobody", "guest", "viewer", "scaler")
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def cli(*arguments, env=None):
    return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)


def error_of(result, code):
    """The one line that a failed command printed."""
    assert (result.exit_code, result.stdout) == (code, ""), result.output
    (line,) = result.stderr.splitlines()
    return line


def jobs_path(namespace):
    return f"/apis/kubeflow.org/v1/namespaces/{namespace}/pytorchjobs"


def self_signed(folder):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain))
    return folder / "tls.crt", folder / "tls.key"


class Kube:
    """Its kubeconfig has a context for each of USERS. Only admin has rights until a test grants some."""

    def __init__(self, folder):
        program, self.crd = require("kube-apiserver"), Path(os.environ.get("PYTORCHJOB_CRD", ""))
        if not self.crd.is_file():
            pytest.skip(
                "needs PYTORCHJOB_CRD to name kubeflow.org_pytorchjobs.yaml: "
                "it is in manifests/base/crds of github.com/kubeflow/trainer, at v1.9.4"
            )
        self.folder, port = folder, unused_port()
        self.url, self.port = f"https://127.0.0.1:{port}", port
        self.certificate, key = self_signed(folder)
        self.tokens = {user: uuid.uuid4().hex for user in USERS}
        groups = {"admin": ",system:masters"}
        rows = (f"{token},{user},{user}{groups.get(user, '')}\n" for user, token in self.tokens.items())
        (folder / "tokens.csv").write_text("".join(rows))
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig")
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        with ExitStack() as stack:
            self.etcd = stack.enter_context(Etcd(folder))
            flags = {
                "etcd-servers": f"http://{self.etcd.endpoints[0]}",
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": port,
                "endpoint-reconciler-type": "none",
                "tls-cert-file": self.certificate,
                "tls-private-key-file": key,
                "token-auth-file": folder / "tokens.csv",
                "authorization-mode": "RBAC",
                "service-account-issuer": self.url,
                "service-account-key-file": key,
                "service-account-signing-key-file": key,
                "service-cluster-ip-range": "10.96.0.0/24",
                "disable-admission-plugins": "ServiceAccount",
            }
            command = [program, *(f"--{flag}={value}" for flag, value in flags.items())]
            stack.enter_context(Server(command, folder / "apiserver.log")).wait_until(lambda: self.serves("/readyz"))
            self.install_crd()
            self._servers = stack.pop_all()

    def write_kubeconfig(self, file, current="admin", namespace=None, token=None, **cluster):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate), **cluster}
        where = {"namespace": namespace} if namespace else {}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": current,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self.tokens[user]}} for user in USERS],
            "contexts": [{"name": user, "context": {"cluster": "test", "user": user, **where}} for user in USERS],
        }
        file.write_text(yaml.safe_dump(content))
        return file

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.tokens['admin']}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        try:
            answer = self._opener.open(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=60
            )
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.read().decode()}") from None
        with answer:
            return json.load(answer) if answer.headers.get_content_type() == "application/json" else answer.read()

    def serves(self, path):
        try:
            return bool(self.request("GET", path))
        except OSError:
            return False

    def kubectl(self, *arguments):
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run([require("kubectl"), *own, *arguments], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done

    def cli(self, *arguments, env=None):
        return cli(*arguments, env={"KUBECONFIG": str(self.kubeconfig), **(env or {})})

    def install_crd(self):
        self.kubectl("create", "--validate=false", "-f", self.crd)
        wait_for(lambda: self.serves("/apis/kubeflow.org/v1") and self.serves(jobs_path("default")), "the CRD")

    def remove_crd(self):
        self.request("DELETE", f"{CRDS}/pytorchjobs.kubeflow.org")
        traces = (f"{CRDS}/pytorchjobs.kubeflow.org", "/apis/kubeflow.org/v1", jobs_path("default"))
        wait_for(lambda: not any(map(self.serves, traces)), "the CRD to go")

    def new_namespace(self, name=None):
        name = name or f"n{uuid.uuid4().hex[:8]}"
        self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def may(self, user, verb, resource, namespace=""):
        """`resource` is written as for `kubectl auth can-i`: pytorchjobs.kubeflow.org/scale."""
        kind, _, subresource = resource.partition("/")
        plural, _, group = kind.partition(".")
        about = {"verb": verb, "resource": plural, "group": group, "subresource": subresource, "namespace": namespace}
        review = {"spec": {"user": user, "resourceAttributes": about}}
        return self.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._servers.close()


def add_job(kube, namespace, name, execution=None, nodes=(2, 4), conditions=("Created", "Running"), message=""):
    pod = {"spec": {"containers": [{"name": "pytorch", "image": "train"}]}}
    job = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name, "labels": {"execution-id": execution} if execution else {}},
        "spec": {
            "elasticPolicy": {"minReplicas": nodes[0], "maxReplicas": nodes[1]},
            "runPolicy": {"backoffLimit": 40},
            "pytorchReplicaSpecs": {"Worker": {"replicas": nodes[1], "template": pod}},
        },
    }
    kube.request("POST", jobs_path(namespace), job)
    if conditions:
        status = {"conditions": [{"type": kind, "status": "True", "message": message} for kind in conditions]}
        kube.request("PATCH", f"{jobs_path(namespace)}/{name}/status", {"status": status})


def replicas(kube, namespace, name):
    return kube.request("GET", f"{jobs_path(namespace)}/{name}")["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"]
