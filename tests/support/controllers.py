"""Stand-ins for the training operator 1.9.4 and the kubelet, which keep a real API server and the test bed in step."""

import contextlib
import ssl
import threading
import time
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kube import jobs_path
from testbed import NAMESPACE

PODS, EVENTS = (f"/api/v1/namespaces/{NAMESPACE}/{kind}" for kind in ("pods", "events"))
GRACE_PERIOD = 20
NO_SUCH_IMAGE = "example.com/no-such-image:1"


class Controllers(contextlib.ExitStack):
    def __init__(self, kube):
        super().__init__()
        self._kube, self._jobs, self._is_closed = kube, [], threading.Event()
        kube.new_namespace(NAMESPACE)
        self._serve_logs()
        thread = threading.Thread(target=self._run)
        thread.start()
        self.callback(thread.join)
        self.callback(self._is_closed.set)

    def submit(self, job):
        self._kube.request("POST", jobs_path(NAMESPACE), job.manifest)
        self._jobs.append(controlled := _ControlledJob(self._kube, job))
        return controlled

    def _run(self):
        while not self._is_closed.wait(0.2):
            for job in list(self._jobs):
                if not job.is_settled:
                    job.reconcile()

    def _serve_logs(self):
        """The API server asks the pod's node for them."""
        jobs = self._jobs

        class Kubelet(BaseHTTPRequestHandler):
            def do_GET(self):
                name = self.path.split("/")[3]
                text = "".join(pod.output for each in jobs for pod in [*each.job.pods.values()] if pod.name == name)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        server, tls = ThreadingHTTPServer(("127.0.0.1", 0), Kubelet), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._kube.folder / "tls.crt", self._kube.folder / "tls.key")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        self.callback(server.server_close)
        self.callback(server.shutdown)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        self._kube.request("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": status})


class _ControlledJob:
    def __init__(self, kube, job):
        self.job, self.ending, self.is_settled = job, None, False
        self._kube, self._path, self._began = kube, f"{jobs_path(NAMESPACE)}/{job.name}", time.monotonic()
        self._restarts, self._signalled, self._done = Counter(), {}, set()
        self._set_condition("Created", "")

    def reconcile(self):
        spec = self._kube.request("GET", self._path)["spec"]
        workers, policy = spec["pytorchReplicaSpecs"]["Worker"], spec["runPolicy"]
        listed = self._kube.request("GET", f"{PODS}?labelSelector=training.kubeflow.org/job-name={self.job.name}")
        pods = {int(pod["metadata"]["name"].rpartition("-")[2]): pod for pod in listed["items"]}
        for number, pod in pods.items():
            self._tend(number, pod)
        self.ending = self.ending or self._find_ending(policy)
        for number in range(0 if self.ending else workers["replicas"]):
            if number not in pods:
                self._create(number, workers["template"])
        clean = policy["cleanPodPolicy"] if self.ending else "None"
        is_unwanted = {"None": lambda n: n >= workers["replicas"], "Running": lambda n: n not in self._done}
        unwanted = [pod for number, pod in pods.items() if is_unwanted.get(clean, lambda _: True)(number)]
        for pod in unwanted:
            with contextlib.suppress(OSError):  # It may just have gone.
                self._kube.request("DELETE", f"{PODS}/{pod['metadata']['name']}")
        self.is_settled = bool(self.ending) and not unwanted

    def _find_ending(self, policy):
        reason = None
        if self._done and self.job.has_ended:
            return self._set_condition("Succeeded", "")
        if self._restarts.total() >= policy.get("backoffLimit", float("inf")):
            reason = "it has reached the specified backoff limit"
        elif time.monotonic() - self._began >= policy.get("activeDeadlineSeconds", float("inf")):
            reason = "it was active longer than specified deadline"
        return reason and self._set_condition("Failed", f"Job {self.job.name} has failed because {reason}")

    def _create(self, number, template):
        labels = template["metadata"]["labels"] | {
            "training.kubeflow.org/job-name": self.job.name,
            "training.kubeflow.org/operator-name": "pytorchjob-controller",
        }
        metadata = {"name": f"{self.job.name}-worker-{number}", "labels": labels}
        pod = self._kube.request("POST", PODS, {"metadata": metadata, "spec": template["spec"] | {"nodeName": "node"}})
        self._restarts[number] = 0
        if (image := template["spec"]["containers"][0]["image"]) == NO_SUCH_IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
            return self._set_status(number, pod, "Pending", {"waiting": waiting})
        self._start(number, pod)
        self._set_condition("Running", "")

    def _start(self, number, pod, same_pod=False):
        self.job.start(number, same_pod=same_pod)
        self._set_status(number, pod, "Running", {"running": {}})
        about = {"kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
        self._record(about, "Started", "Started container pytorch", self._restarts[number] + 1, pod["metadata"]["uid"])

    def _tend(self, number, pod):
        container, name = self.job.pods.get(number), pod["metadata"]["name"]
        has_ended = container is None or container.ended_at
        if "deletionTimestamp" in pod["metadata"]:
            if has_ended:
                self._kube.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
            elif container not in self._signalled:
                self._signalled[container] = time.monotonic()
                container.terminate()
            elif time.monotonic() - self._signalled[container] > GRACE_PERIOD:
                container.kill()
        elif container and has_ended and number not in self._done:
            if not (status := container.process.returncode):
                self._done.add(number)
                return self._set_status(number, pod, "Succeeded", {"terminated": {"exitCode": 0}})
            words, is_killed, _ = container.output[-500:].partition("unshare: ")  # That then exits with 1.
            code = 137 if is_killed else status if status > 0 else 128 - status
            message = f"Error pod {name} container pytorch exitCode: {code} terminated message: {words}"
            self._record({"kind": "PyTorchJob", "name": self.job.name}, "Error", message, 1, uuid.uuid4().hex)
            self._restarts[number] += 1
            self._start(number, pod, same_pod=True)

    def _set_status(self, number, pod, phase, state):
        container = {"name": "pytorch", "restartCount": self._restarts[number], "state": state}
        status = {"phase": phase, "containerStatuses": [container]}
        self._kube.request("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})

    def _set_condition(self, kind, message):
        status = {"conditions": [{"type": kind, "status": "True", "message": message}]}
        self._kube.request("PATCH", f"{self._path}/status", {"status": status})
        return kind

    def _record(self, about, reason, message, count, name):
        """An event that repeats is one object, with a count."""
        if count > 1:
            return self._kube.request("PATCH", f"{EVENTS}/{name}", {"count": count})
        event = {"involvedObject": about | {"namespace": NAMESPACE}, "reason": reason, "message": message, "count": 1}
        self._kube.request("POST", EVENTS, event | {"metadata": {"name": name}, "source": {"host": "node"}})
