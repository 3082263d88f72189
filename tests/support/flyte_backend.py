"""A stand-in for Flyte's backend, on flyteidl's own gRPC services. It runs single tasks on the test bed."""

import base64
import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
from flyteidl.admin import execution_pb2, launch_plan_pb2, node_execution_pb2, task_pb2, workflow_pb2
from flyteidl.core.execution_pb2 import WorkflowExecution
from flyteidl.service import admin_pb2_grpc, dataproxy_pb2, dataproxy_pb2_grpc
from testbed import Job, manifest_of

from flytekitplugins_elastic.cluster.manifest import Execution


class FlyteBackend(admin_pb2_grpc.AdminServiceServicer, dataproxy_pb2_grpc.DataProxyServiceServicer):
    def __init__(self, folder, network, minio):
        self.tasks, self.workflows, self.jobs, self._requests = {}, {}, {}, {}
        self._folder, self._network, self._minio = folder, network, minio
        self._attempts, self.controllers = Counter(), None
        self.s3, self.bucket = minio.client(), minio.new_bucket().removeprefix("s3://")
        self._running = contextlib.ExitStack()
        self._server = grpc.server(ThreadPoolExecutor(4))
        admin_pb2_grpc.add_AdminServiceServicer_to_server(self, self._server)
        dataproxy_pb2_grpc.add_DataProxyServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self.config = folder / "flyte.yaml"
        self.config.write_text(f"admin:\n  endpoint: dns:///127.0.0.1:{port}\n  insecure: true\n")

    def close(self):
        self._server.stop(None).wait()
        self._running.close()

    def read(self, prefix):
        return self._minio.read(f"s3://{self.bucket}/{prefix}")

    def CreateUploadLocation(self, request, _):
        key = f"uploads/{request.filename_root or base64.b32encode(request.content_md5).decode()}/{request.filename}"
        parameters = {"Bucket": self.bucket, "Key": key, "ContentMD5": base64.b64encode(request.content_md5).decode()}
        signed = self.s3.generate_presigned_url("put_object", parameters)
        return dataproxy_pb2.CreateUploadLocationResponse(signed_url=signed, native_url=f"s3://{self.bucket}/{key}")

    def CreateTask(self, request, _):
        request.spec.template.id.CopyFrom(request.id)
        self.tasks[request.id.name] = request.spec.template
        return task_pb2.TaskCreateResponse()

    def GetTask(self, request, context):
        if request.id.name not in self.tasks:
            context.abort(grpc.StatusCode.NOT_FOUND, request.id.name)
        return task_pb2.Task(id=request.id, closure={"compiled_task": {"template": self.tasks[request.id.name]}})

    def CreateWorkflow(self, request, _):
        self.workflows[request.id.name] = request.spec.template
        return workflow_pb2.WorkflowCreateResponse()

    def CreateLaunchPlan(self, request, _):
        return launch_plan_pb2.LaunchPlanCreateResponse()

    def CreateExecution(self, request, _):
        self.s3.put_object(Bucket=self.bucket, Key=f"{request.name}/inputs.pb", Body=request.inputs.SerializeToString())
        self._requests[request.name] = request
        self._start_attempt(request.name)
        return execution_pb2.ExecutionCreateResponse(
            id={"project": request.project, "domain": request.domain, "name": request.name}
        )

    def _start_attempt(self, execution):
        names = [execution, *(f"{execution}-{number}" for number in range(1, self._attempts[execution] + 1))]
        name, bucket = names[-1], f"s3://{self.bucket}"
        paths = {
            "input": f"{bucket}/{execution}/inputs.pb",
            "outputPrefix": f"{bucket}/{name}/outputs",
            "rawOutputDataPrefix": f"{bucket}/{name}/raw",
            "checkpointOutputPrefix": f"{bucket}/{name}/raw/checkpoints",
            "prevCheckpointPrefix": f"{bucket}/{names[-2]}/raw/checkpoints" if names[1:] else '""',
        }
        (folder := self._folder / name).mkdir()
        manifest = manifest_of(
            self._template(execution), name, Execution(execution, "project", "domain", len(names) - 1)
        )
        job = Job(manifest, folder, self._network, paths, lambda: self.read(f"{name}/outputs/"), self._minio.flyte_env)
        self._running.enter_context(job)
        self.controllers.submit(job) if self.controllers else job.start()
        self.jobs[execution] = job
        self._attempts[execution] += 1

    def _template(self, execution):
        return self.tasks[self._requests[execution].spec.launch_plan.name]

    def GetExecution(self, request, _):
        name, closure = request.id.name, {"phase": WorkflowExecution.RUNNING}
        job, may_retry = self.jobs[name], self._attempts[name] <= self._template(name).metadata.retries.retries
        if job.has_ended and job.verdict().error and job.verdict().recoverable and may_retry:
            self._start_attempt(name)
            job = self.jobs[name]
        if job.has_ended and (error := job.verdict().error):
            closure = {"phase": WorkflowExecution.FAILED, "error": {"code": error.code, "message": error.message}}
        elif job.has_ended:
            closure = {"phase": WorkflowExecution.SUCCEEDED}
        return execution_pb2.Execution(id=request.id, spec=self._requests[request.id.name].spec, closure=closure)

    def GetExecutionData(self, request, _):
        job = self.jobs[request.id.name]
        outputs = job.verdict().outputs if job.has_ended else None
        return execution_pb2.WorkflowExecutionGetDataResponse(
            full_inputs=self._requests[request.id.name].inputs, full_outputs=outputs
        )

    def ListNodeExecutions(self, request, _):
        return node_execution_pb2.NodeExecutionList()
