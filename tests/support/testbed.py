"""Runs a PyTorchJob's pods as the operator would, and reads their result as Flyte would."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass

import forks
import psutil
from container import split
from flyteidl.core import errors_pb2, literals_pb2
from flytekit.core.context_manager import FlyteContextManager
from flytekit.core.type_engine import TypeEngine
from programs import marked_processes
from servers import wait_for
from specs import serialize

from flytekitplugins_elastic.cluster.manifest import pytorch_job

NAMESPACE = "project-domain"


@dataclass
class Verdict:
    """What was in the output folder when the first pod exited with 0."""

    files: list
    outputs: literals_pb2.LiteralMap | None
    error: errors_pb2.ContainerError | None

    @classmethod
    def read(cls, files):
        errors = [
            errors_pb2.ErrorDocument.FromString(data).error for name, data in files.items() if name.startswith("error")
        ]
        outputs = literals_pb2.LiteralMap.FromString(files["outputs.pb"]) if "outputs.pb" in files else None
        return cls(sorted(files), outputs, errors[0] if errors else None)

    @property
    def text(self):
        assert self.error is None, self.error.message
        assert self.files.count("outputs.pb") == 1, "a pod exited with 0 before the outputs were stored"
        return self.outputs.literals["o0"].scalar.primitive.string_value

    @property
    def recoverable(self):
        return self.error.kind == errors_pb2.ContainerError.RECOVERABLE


class Pod:
    def __init__(self, name, command, env, cwd, log):
        self.name, self.log, self.mark = name, log, uuid.uuid4().hex
        self.ended_at = None
        with open(log, "wb") as output:
            self.process = forks.Popen(
                command,
                env=env | {forks.MARK: self.mark},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._isolated = bool(split(command)[0])

    def signal_all(self, number):
        for process in sorted(marked_processes(self.mark), key=lambda process: process.pid):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self._signal_first(signal.SIGKILL) if self._isolated else self.signal_all(signal.SIGKILL)

    def terminate(self):
        self._signal_first(signal.SIGTERM)

    def _signal_first(self, number):
        """The container's process 1, which is what the kubelet signals."""
        with contextlib.suppress(psutil.Error):
            outer = psutil.Process(self.process.pid)
            for process in (outer.children() if self._isolated else None) or [outer]:
                process.send_signal(number)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_line(self, text):
        wait_for(lambda: text in self.output, lambda: f"{text!r} from {self.name}:\n{self.output}")

    def wait(self):
        wait_for(lambda: self.ended_at, lambda: f"the end of {self.name}:\n{self.output}")
        return self.process.returncode


def manifest_of(template, name, execution=None, mounts=None):
    """A PyTorchJob, or a plain pod for a task of one node.

    `mounts` has the paths that each of the cluster's PodTemplates mounts. The default one's name is empty.
    """
    shared_memory = template.extended_resources.shared_memory.mount_path
    if shared_memory in (mounts or {}).get(template.metadata.pod_template_name, ()):
        raise ValueError(f"BadTaskSpecification: {shared_memory} is already mounted in container")
    if template.type == "pytorch":
        return pytorch_job(template, name, NAMESPACE, execution)
    env = [{"name": pair.key, "value": pair.value} for pair in template.container.env]
    container = {"args": list(template.container.args), "env": env}
    return {"kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container]}}


def _read(manifest, network):
    """The number of pods, their container, and what the operator adds to its environment."""
    if manifest["kind"] == "Pod":
        return 1, manifest["spec"]["containers"][0], {}
    policy, workers = manifest["spec"]["elasticPolicy"], manifest["spec"]["pytorchReplicaSpecs"]["Worker"]
    env = {
        "PET_NNODES": f"{policy['minReplicas']}:{policy['maxReplicas']}",
        "PET_NPROC_PER_NODE": str(policy["nProcPerNode"]),
        "PET_MAX_RESTARTS": str(policy["maxRestarts"]),
        "PET_RDZV_BACKEND": policy["rdzvBackend"],
        "PET_RDZV_ENDPOINT": network.endpoint(f"{manifest['metadata']['name']}-worker-0"),
    }
    return workers["replicas"], workers["template"]["spec"]["containers"][0], env


def can_succeed(manifest):
    """The operator waits for a pod in phase Succeeded, all of whose containers have ended for good."""
    workers = manifest["spec"].get("pytorchReplicaSpecs", {}).get("Worker")
    return not workers or (workers["restartPolicy"] != "Always" and len(workers["template"]["spec"]["containers"]) == 1)


class Job:
    def __init__(self, manifest, folder, network, paths, read_outputs, env=None, cwd=None):
        """`paths` fills Flyte's placeholders, and `read_outputs` gives the output folder's files."""
        self.manifest, self.name, self.folder, self.network = manifest, manifest["metadata"]["name"], folder, network
        self.pods, self.all_pods, self._shared_memory = {}, [], {}
        self.restarts_pods = False
        self._verdict, self.read_outputs, self._cwd = None, read_outputs, cwd or folder
        self._lock = threading.RLock()
        self.replicas, container, operator_env = _read(manifest, network)
        self._paths, self.name_variable = paths, "_F_WN"
        self.use_command(container["args"], {})
        self._can_succeed = can_succeed(manifest)
        self.env = {
            **os.environ,
            **{variable["name"]: variable["value"] for variable in container["env"] if "value" in variable},
            **operator_env,
            **(env or {}),
        }

    def use_command(self, words, more_paths):
        self._command = words
        for placeholder, path in (self._paths | more_paths).items():
            self._command = [word.replace(f"{{{{.{placeholder}}}}}", str(path)) for word in self._command]

    @classmethod
    def of_task(cls, task, inputs, folder, network, env=None, paths=None, name="job"):
        """With a folder as its blob store."""
        outputs = folder / "outputs"
        outputs.mkdir(parents=True)
        literals = TypeEngine.dict_to_literal_map(
            FlyteContextManager.current_context(), inputs, task.python_interface.inputs
        )
        (folder / "inputs.pb").write_bytes(literals.to_flyte_idl().SerializeToString())
        paths = {
            "input": folder / "inputs.pb",
            "outputPrefix": outputs,
            "rawOutputDataPrefix": folder / "raw",
            "checkpointOutputPrefix": folder / "checkpoints",
            "prevCheckpointPrefix": '""',
            **(paths or {}),
        }
        source = os.path.dirname(getattr(task, "python_function_task", task).task_function.__code__.co_filename)
        env = {"PYTHONPATH": os.pathsep.join([source, os.environ["PYTHONPATH"]]), **(env or {})}
        manifest = manifest_of(serialize(task), name)
        return cls(
            manifest,
            folder,
            network,
            paths,
            lambda: {p.name: p.read_bytes() for p in outputs.iterdir() if p.is_file()},
            env,
        )

    def start(self, *numbers, resolvable=True, env=None, same_pod=False):
        """A container that is started again in the same pod finds /dev/shm as it left it."""
        for number in numbers or range(self.replicas):
            with self._lock:
                name = f"{self.name}-worker-{number}"
                if not same_pod:
                    self._shared_memory[number] = tempfile.mkdtemp(prefix="shm-", dir=self.folder)
                command = [*self.network.attach(name, resolvable, self._shared_memory[number]), *self._command]
                given = self.env | {self.name_variable: name} | (env or {})
                variables = {k: v for k, v in given.items() if v is not None}
                pod = Pod(name, command, variables, self._cwd, self.folder / f"{name}.{len(self.all_pods)}.log")
                self.pods[number] = pod
                self.all_pods.append(pod)
            threading.Thread(target=self._supervise, args=(number, pod), daemon=True).start()

    def _supervise(self, number, pod):
        status = pod.process.wait()
        with self._lock:
            if status == 0 and self._verdict is None and self._can_succeed:
                self._verdict = Verdict.read(self.read_outputs())
            if self.pods[number] is pod:
                self.network.detach(pod.name)
                if status and self.restarts_pods and self._verdict is None:
                    self.start(number, same_pod=status != 128 + signal.SIGTERM)
            pod.ended_at = time.time()

    @property
    def has_ended(self):
        return self._verdict is not None

    @property
    def stored_files(self):
        return sorted(self.read_outputs())

    def verdict(self, timeout=120):
        return wait_for(lambda: self._verdict, lambda: f"a pod to exit with 0:\n{self.logs()}", timeout)

    def finish(self, timeout=120):
        """The verdict, once every pod has ended by itself and left nothing running."""
        verdict = self.verdict(timeout)
        for pod in list(self.all_pods):
            pod.wait()
            wait_for(lambda pod=pod: not marked_processes(pod.mark), f"the processes of {pod.name}", 20)
        assert self.stored_files == verdict.files, "something was stored after the job had ended"
        return verdict

    def logs(self):
        return "\n".join(
            f"--- {pod.log.name} ({pod.process.returncode})\n{pod.output[-5000:]}" for pod in self.all_pods
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._lock:
            self.restarts_pods = False
        for pod in self.all_pods:
            pod.signal_all(signal.SIGKILL)
            pod.wait()
        print(self.logs())
