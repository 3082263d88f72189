"""Flyte 2 changes fsspec for the whole process, so each of these runs in a program of its own."""

import re

import programs
from scripted import ScriptedJob
from servers import Minio

HEADER = """
import asyncio, os, signal, sys
import flyte, flyte.errors, flyte.report
from flytekitplugins_elastic.flyte2 import Elastic, RunPolicy
"""


def run(tmp_path, source):
    env = {"DO_NOT_TRACK": "1", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    return programs.run(programs.write(tmp_path / "wf.py", source, HEADER), env=env, cwd=tmp_path)


def test_direct_calls_and_local_runs_start_real_workers(tmp_path):
    source = """
        from pathlib import Path
        import torch, torch.distributed as dist
        from flyte.io import Dir, File
        from flytekitplugins_elastic import checkpoint

        config = Elastic(2, 1, max_restarts=1, nccl_collective_timeout_sec=7, nccl_enable_monitoring=False)
        env = flyte.TaskEnvironment("train", plugin_config=config)

        def count():
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.ones(1))
            return int(total)

        @env.task
        def plain(word: str, times: int = 2) -> str:
            size, is_first = count(), checkpoint.load() is None
            checkpoint.save(1, step=1)
            dist.barrier()
            if is_first and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
            assert "flytekit" not in sys.modules
            timeout = dist.distributed_c10d.default_pg_nccl_timeout.seconds
            monitoring = os.environ["TORCH_NCCL_ENABLE_MONITORING"]
            settings = os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"], timeout, monitoring
            return f"{word * times} on {size}, {flyte.ctx().mode}, {settings}"

        @env.task
        async def with_files(file: File, folder: Dir) -> tuple[File, Dir]:
            text = Path(await file.download()).read_text() + Path(await folder.download(), "b.txt").read_text()
            Path(out := f"out-{os.environ['RANK']}").mkdir(exist_ok=True)
            Path(out, "c.txt").write_text(f"{text} on {count()}")
            return await File.from_local(f"{out}/c.txt"), await Dir.from_local(out)

        @env.task(report=True)
        def failing(is_final: bool) -> None:
            flyte.report.log("the user's own")  # It would hang in a fork that lacked flyte's thread.
            if os.environ["RANK"] == "1":
                raise type("Own", (flyte.errors.NonRecoverableError,), {})("for good") if is_final else KeyError("k")

        if __name__ == "__main__":
            print("direct:", plain("ab"))
            flyte.init()
            print("run:", flyte.run(plain, word="c", times=1).outputs()[0])
            Path("in").mkdir()
            Path("in/a.txt").write_text("a"), Path("in/b.txt").write_text("b")
            inputs = {"file": File(path=os.path.abspath("in/a.txt")), "folder": Dir(path=os.path.abspath("in"))}
            for file, folder in (flyte.run(with_files, **inputs).outputs(), asyncio.run(with_files(**inputs))):
                print("files:", Path(file.path).read_text(), os.listdir(folder.path))
            for is_final, call in ((True, failing), (False, lambda **given: flyte.run(failing, **given))):
                try:
                    call(is_final=is_final)
                except flyte.errors.RuntimeUserError as error:
                    print("error:", type(error).__name__, error.code, str(error).splitlines()[0])
    """
    output = run(tmp_path, source)
    assert "direct: abab on 2, local, ('300', 7, '0')" in output and "run: c on 2, local" in output
    assert output.count("files: ab on 2 ['c.txt']") == 2
    assert (
        "error: NonRecoverableError NonRecoverableError rank 1 on node-1 raised NonRecoverableError: for good" in output
    )
    assert re.search(r"error: \w+ KeyError rank 1 on node-1 raised KeyError: 'k'", output)
    assert "no operator started this process" in output


def test_it_serializes_as_the_official_plugin_does(tmp_path):
    source = """
        import dataclasses, json, pathlib
        from flyte._internal.runtime.task_serde import get_proto_task
        from flyte.models import SerializationContext
        from flyteidl2.plugins.kubeflow.pytorch_pb2 import DistributedPyTorchTrainingTask
        from flyteplugins.pytorch import task as official
        from google.protobuf.json_format import MessageToDict, ParseDict

        def train() -> None: ...

        def template(config, **options):
            task = flyte.TaskEnvironment("env", image="train:1", plugin_config=config, **options).task(train)
            return get_proto_task(task, SerializationContext("v1", root_dir=pathlib.Path.cwd()))

        theirs = [(f.name, f.default) for f in dataclasses.fields(official.Elastic)]
        ours = [(f.name, f.default) for f in dataclasses.fields(Elastic) if not f.kw_only]
        assert [name for name, _ in ours] == [name for name, _ in theirs] and ours[2:] == theirs[2:]
        policy = official.RunPolicy("all", 60, 3600, 7)
        for arguments in [(2, 8), ("2:4", 1, "c10d", policy, 3, 0), (1, 4)]:
            a, b = template(Elastic(*arguments)), template(official.Elastic(*arguments))
            assert (a.type, a.task_type_version, a.interface) == (b.type, b.task_type_version, b.interface)
            if a.type == "pytorch":
                a, b = (ParseDict(MessageToDict(each.custom), DistributedPyTorchTrainingTask()) for each in (a, b))
                assert (a.elastic_config, a.worker_replicas.replicas) == (b.elastic_config, b.worker_replicas.replicas)
                assert a.run_policy == b.run_policy or policy not in arguments
        assert template(Elastic(2)).extended_resources.shared_memory.mount_path == "/dev/shm"
        assert not template(Elastic(2), pod_template="named").extended_resources.HasField("shared_memory")
        assert "flytekit" not in sys.modules
        try:
            Elastic(run_policy=RunPolicy("some"))
        except ValueError as error:
            print(error)
    """
    assert "clean_pod_policy='some' is not valid" in run(tmp_path, source)


def test_a_retry_resumes_from_minio_and_a_failure_has_its_report(tmp_path, network):
    def attempt(number):
        paths = {
            "outputPrefix": f"{bucket}/a0/{number}",
            "rawOutputDataPrefix": f"{bucket}/{number}/raw",
            "checkpointOutputPrefix": f"{bucket}/{number}/raw/_flytecheckpoints",
            "prevCheckpointPrefix": f"{bucket}/{number - 1}/raw/_flytecheckpoints" if number else '""',
        }
        env = minio.flyte_env | {"SCRIPT_REPORT": "1"}
        script = ScriptedJob(tmp_path / str(number), network, {}, "1:2", env=env, paths=paths, flyte=2)
        script.job.read_outputs = lambda: minio.read(f"{bucket}/a0/{number}/")
        return script

    with Minio(tmp_path, network.address) as minio:
        bucket = minio.new_bucket()
        with (script := attempt(0)).job as job:
            job.start()
            script.next_round()
            job.pods[0].kill()
            assert script.next_round().pods == [1]
            script.order(0, "raise recoverable")
            verdict = job.finish()
            assert verdict.recoverable and "rank 0 on job-worker-1 raised ZeroDivisionError" in verdict.error.message
            report = job.read_outputs()["report.html"].decode()
            assert "<b>Failed</b>" in report and "<b>loss</b>" in report and f"{bucket}/0/raw/" in report
        with (script := attempt(2)).job as job:  # The pods of attempt 1 never started.
            job.start()
            assert script.next_round().resumed_at > 3
            assert script.finish().text == "hello from 2"
            assert len(script.events("storing")) == 1
            assert "blob store" in job.read_outputs()["report.html"].decode()


def test_an_exclusive_write_is_exclusive(tmp_path, minio, monkeypatch):
    source = f"""
        from flytekitplugins_elastic.checkpoint.format.location import any_filesystem, write_whole
        from flytekitplugins_elastic.flyte2.storage import filesystem

        store = filesystem(uri := "{minio.new_bucket()}/folder/entry")
        write_whole(store, uri, b"first", exclusive=True)
        try:
            write_whole(store, uri, b"second", exclusive=True)
        except FileExistsError:
            print(any_filesystem(uri).cat_file(uri))
        store.rm(uri.rpartition("/")[0], recursive=True)
        print(store.exists(uri))
    """
    for name, value in minio.flyte_env.items():
        monkeypatch.setenv(name, value)
    assert run(tmp_path, source) == "b'first'\nFalse\n"
