"""`flyte-elastic doctor`: each test breaks one thing on a ready cluster."""

import json
import shlex
from contextlib import suppress

import pytest
import yaml
from kube import CRDS, ROOT, Kube, cli, error_of, self_signed
from servers import Etcd, unused_port, wait_for

ALL_OK = dict.fromkeys(("cluster", "crd", "operator", "plugin", "rbac", "template"), "ok")
OPERATOR = "/apis/apps/v1/namespaces/kubeflow/deployments/training-operator"
FLYTE = "/apis/apps/v1/namespaces/flyte/deployments/backend"
SETTINGS = "/api/v1/namespaces/flyte/configmaps/settings"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as kube:
        kube.new_namespace("flyte")
        kube.new_namespace("kubeflow")
        kube.kubectl("apply", "-k", ROOT / "plugin/flyte-binary")
        wait_for(lambda: kube.may(account("flyte-backend-flyte-binary"), "list", "pytorchjobs.kubeflow.org"), "RBAC")
        yield kube


@pytest.fixture
def kube(server):
    deploy(server, OPERATOR, {"control-plane": "kubeflow-training-operator"})
    deploy_flyte(server)
    configure(server, {"001-plugins.yaml": plugins("container", "pytorch")})
    return server


def account(name):
    return f"system:serviceaccount:flyte:{name}"


def replace(kube, path, body):
    with suppress(OSError):
        kube.request("DELETE", path)
    collection, _, name = path.rpartition("/")
    kube.request("POST", collection, body | {"metadata": {"name": name}})


def deploy(kube, path, labels, available=1, image="image", **pod):
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": image}], **pod}}
    replace(kube, path, {"spec": {"selector": {"matchLabels": labels}, "template": template}})
    counts = dict.fromkeys(("replicas", "readyReplicas", "availableReplicas"), available)
    kube.request("PATCH", f"{path}/status", {"status": counts})


def deploy_flyte(kube, service_account="flyte-backend-flyte-binary", labels=None):
    sources = [{"configMap": {"name": "settings"}}, {"configMap": {"name": "absent"}}, {"secret": {"name": "keys"}}]
    volumes = [{"name": "config", "projected": {"sources": sources}}]
    labels = labels or {"app.kubernetes.io/component": "flyte-binary"}
    deploy(kube, FLYTE, labels, serviceAccountName=service_account, volumes=volumes)


def configure(kube, files):
    data = {name: yaml.safe_dump(content) for name, content in files.items()}
    replace(kube, SETTINGS, {"data": data | {"namespace.yaml": "name: {{ namespace }}"}})


def plugins(*names, **more):
    return {"tasks": {"task-plugins": {"enabled-plugins": list(names), **more}}}


def doctor(kube, *arguments, env=None, **expected):
    """Asserts which checks are not ok, and gives the findings."""
    result = kube.cli("doctor", "-o", "json", *arguments, env=env)
    found = {each["check"]: each for each in json.loads(result.stdout)["checks"]}
    assert {check: each["result"] for check, each in found.items()} == ALL_OK | expected, result.stdout
    assert result.exit_code == int("failed" in expected.values())
    assert all(each["fix"] for each in found.values() if each["result"] == "failed")
    return found


def test_a_ready_cluster(kube):
    result = kube.cli("doctor")
    assert [line.split()[:2] for line in result.stdout.splitlines()] == [["ok", check] for check in ALL_OK]
    assert result.exit_code == 0


def test_an_unreachable_cluster(kube, tmp_path):
    file = kube.write_kubeconfig(tmp_path / "config", server=f"https://127.0.0.1:{unused_port()}")
    found = doctor(kube, "--kubeconfig", file, **dict.fromkeys(ALL_OK, "unknown") | {"cluster": "failed"})
    assert "Connection refused" in found["cluster"]["detail"]
    assert cli("doctor", "--kubeconfig", file).stdout.splitlines()[1].split()[0] == "Fix:"


def test_what_it_may_not_check_is_unknown(kube):
    found = doctor(
        kube, "--context", "nobody", operator="unknown", plugin="unknown", rbac="unknown", template="unknown"
    )
    assert 'User "nobody" cannot list resource "deployments"' in found["operator"]["detail"]


def test_someone_who_may_read_only_flytes_namespace(kube):
    kube.kubectl("-n", "flyte", "create", "role", "read", "--verb=get,list", "--resource=deployments,configmaps")
    kube.kubectl("-n", "flyte", "create", "rolebinding", "read", "--role=read", "--user=guest")
    wait_for(lambda: kube.may("guest", "get", "configmaps", "flyte"), "RBAC")
    doctor(kube, "--context", "guest", operator="unknown", rbac="unknown")


def test_a_missing_crd_and_trainer_2(kube):
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
    names = {"kind": "TrainJob", "plural": "trainjobs"}
    spec = {"group": "trainer.kubeflow.org", "scope": "Namespaced", "names": names, "versions": [version]}
    kube.remove_crd()
    try:
        assert "is not installed" in doctor(kube, crd="failed")["crd"]["detail"]
        assert "no PyTorchJob CRD" in error_of(kube.cli("status"), 1)
        kube.request("POST", CRDS, {"metadata": {"name": "trainjobs.trainer.kubeflow.org"}, "spec": spec})
        wait_for(lambda: kube.serves("/apis/trainer.kubeflow.org"), "Trainer 2's CRD")
        assert "Only Kubeflow Trainer 2" in doctor(kube, crd="failed")["crd"]["detail"]
    finally:
        kube.install_crd()
    doctor(kube)


def test_the_operator(kube):
    deploy(kube, OPERATOR, {"app": "own-chart"}, available=0, image="mirror/training-operator:1")
    assert "has no available pod" in doctor(kube, operator="failed")["operator"]["detail"]
    kube.request("DELETE", OPERATOR)
    assert "overlays/standalone" in doctor(kube, operator="failed")["operator"]["fix"]


@pytest.mark.parametrize(
    ("files", "result"),
    [
        ({"a.yaml": plugins("container")}, "failed"),
        ({"001-plugins.yaml": plugins("pytorch"), "100-inline-config.yaml": plugins("container")}, "failed"),
        ({"a.yaml": plugins("pytorch", "container", **{"default-for-task-types": {"pytorch": "container"}})}, "failed"),
        ({"a.yaml": plugins()}, "ok"),
        ({"a.yaml": {"tasks": "?"}}, "unknown"),
    ],
)
def test_the_plugin(kube, files, result):
    configure(kube, files)
    doctor(kube, plugin=result)


@pytest.mark.parametrize(
    ("chart", "labels", "keys"),
    [
        ("flyte-binary", {"app.kubernetes.io/component": "flyte-binary"}, ("configuration", "inline")),
        ("flyte-core", {"app.kubernetes.io/name": "flytepropeller"}, ("configmap", "enabled_plugins")),
    ],
)
def test_the_values_that_it_names_enable_the_plugin(kube, chart, labels, keys):
    deploy_flyte(kube, labels=labels)
    configure(kube, {"001.yaml": plugins("container")})
    assert f"plugin/{chart}/values.yaml" in doctor(kube, plugin="failed")["plugin"]["fix"]
    values = yaml.safe_load((ROOT / "plugin" / chart / "values.yaml").read_text())
    configure(kube, {"001.yaml": plugins("container"), "100.yaml": values[keys[0]][keys[1]]})
    doctor(kube)


def test_no_flyte(kube):
    doctor(kube, "--flyte-namespace", "flyte")
    without = {"plugin": "failed", "rbac": "unknown", "template": "unknown"}
    doctor(kube, "--flyte-namespace", "default", **without)
    kube.request("DELETE", FLYTE)
    assert "no flyte-binary or flytepropeller" in doctor(kube, **without)["plugin"]["detail"]


def test_the_fix_for_missing_rights_works(kube, monkeypatch):
    deploy_flyte(kube, service_account="own-release")
    found = doctor(kube, rbac="failed")["rbac"]
    assert "may not get, list, watch, create, patch, delete PyTorchJobs in all namespaces" in found["detail"]
    monkeypatch.chdir(ROOT)
    for command in found["fix"].split(" && "):
        kube.kubectl(*shlex.split(command)[1:])
    wait_for(lambda: kube.may(account("own-release"), "list", "pytorchjobs.kubeflow.org"), "RBAC")
    doctor(kube)


def test_rights_in_one_namespace_suffice_only_for_a_flyte_limited_to_it(kube):
    team = kube.new_namespace()
    deploy_flyte(kube, service_account="narrow")
    role = ("--clusterrole=flyte-elastic-backend", "--serviceaccount=flyte:narrow")
    kube.kubectl("-n", team, "create", "rolebinding", "narrow", *role)
    wait_for(lambda: kube.may(account("narrow"), "list", "pytorchjobs.kubeflow.org", team), "RBAC")
    detail = doctor(kube, "-n", team, rbac="failed")["rbac"]["detail"]
    assert detail.endswith("may not get, list, watch PyTorchJobs in all namespaces.")
    configure(kube, {"a.yaml": plugins("pytorch") | {"propeller": {"limit-namespace": team}}})
    doctor(kube)


def test_etcd(kube):
    alive, dead = kube.etcd.endpoints[0], f"127.0.0.1:{unused_port()}"
    assert (
        f"1 of 2 endpoints are healthy; {dead}"
        in doctor(kube, "--etcd", f"{dead},{alive}", etcd="ok")["etcd"]["detail"]
    )
    assert "Connection refused" in doctor(kube, "--etcd", dead, etcd="failed")["etcd"]["detail"]
    assert "not etcd's" in doctor(kube, "--etcd", f"127.0.0.1:{kube.port}", etcd="failed")["etcd"]["detail"]


def test_etcd_with_mutual_tls(kube, tmp_path):
    cert, key = map(str, self_signed(tmp_path))
    flags = (f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth")
    trust = {"FLYTE_ELASTIC_ETCD_CA_CERT": cert}
    with Etcd(tmp_path, scheme="https", flags=flags) as etcd:
        option = ("--etcd", f"https://{etcd.endpoints[0]}")
        doctor(kube, *option, env=trust | {"FLYTE_ELASTIC_ETCD_CERT": cert, "FLYTE_ELASTIC_ETCD_KEY": key}, etcd="ok")
        doctor(kube, *option, env=trust, etcd="failed")
        assert "CERTIFICATE_VERIFY_FAILED" in doctor(kube, *option, etcd="failed")["etcd"]["detail"]
        missing = {"FLYTE_ELASTIC_ETCD_CA_CERT": str(tmp_path / "absent")}
        assert "cannot load the files" in doctor(kube, *option, env=missing, etcd="failed")["etcd"]["detail"]


def test_a_default_pod_template_that_mounts_shared_memory(kube):
    def add_template(namespace, path):
        container = {"name": "default", "image": "i", "volumeMounts": [{"name": "v", "mountPath": path}]}
        spec = {"containers": [container], "volumes": [{"name": "v", "emptyDir": {}}]}
        replace(kube, f"/api/v1/namespaces/{namespace}/podtemplates/base", {"template": {"spec": spec}})

    configure(kube, {"001.yaml": plugins("pytorch") | {"plugins": {"k8s": {"default-pod-template-name": "base"}}}})
    doctor(kube)
    add_template("flyte", "/dev/shm")
    found = doctor(kube, template="failed")["template"]
    assert "flyte/base mounts /dev/shm" in found["detail"] and "pod_template_name='base'" in found["fix"]
    doctor(kube, "-n", namespace := kube.new_namespace(), template="failed")
    add_template(namespace, "/data")
    doctor(kube, "-n", namespace)
