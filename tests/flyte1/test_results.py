"""How a pod stores the job's result."""

import contextlib
import errno
import subprocess

import pytest
from flytekit import map_task
from scripted import ScriptedJob
from scripted_task import shout
from servers import Etcd
from testbed import Job


@contextlib.contextmanager
def full_disk(folder):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        with pytest.raises(OSError) as caught:
            (folder / "ballast").write_bytes(bytes(1 << 20))
        assert caught.value.errno == errno.ENOSPC
        yield folder / "ballast"
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_result_counts_only_once_it_is_stored_whole(tmp_path, network):
    script = ScriptedJob(tmp_path / "job", network, {}, "1:2")
    with full_disk(script.folder / "outputs") as ballast, script.job as job:
        job.start()
        script.next_round()
        script.order(0, "finish")
        assert job.pods[0].wait() == 1
        assert "cannot store the job's result" in job.pods[0].output
        assert "No space left on device" in job.pods[0].output
        assert (job.has_ended, job.stored_files) == (False, ["ballast"])

        assert script.next_round().pods == [1]
        script.order(0, "finish")
        job.pods[1].wait_for_line("cannot store the job's result")
        ballast.unlink()
        assert job.finish().text == "hello from 1"


@pytest.mark.parametrize("nnodes", [pytest.param(1, marks=pytest.mark.long), 2])
def test_a_huge_exception_makes_a_small_error_file(tmp_path, network, nnodes):
    script = ScriptedJob(tmp_path / "job", network, {}, nnodes)
    with script.job as job:
        job.start()
        script.next_round()
        script.order(0, "raise at length")
        message = job.finish().error.message
        assert (script.folder / "outputs/error.pb").stat().st_size < 2**20
        assert "ValueError: first xxx" in message
        assert "xxx last" in message


def test_a_conversion_that_holds_the_gil_does_not_make_its_pod_look_dead(tmp_path, network):
    with Etcd(tmp_path, 1, network.address) as etcd:
        backend = {"rdzv_backend": "etcd-v3", "rdzv_endpoint": etcd.endpoints}
        script = ScriptedJob(tmp_path / "job", network, backend, "1:2")
        (script.folder / "hold-gil").write_text("10")  # Twice the silence after which a node is lost.
        with script.job as job:
            job.start()
            script.next_round()
            assert script.finish().text == "hello from 2"
            assert [pod.wait() for pod in job.all_pods] == [0, 0]


def test_a_mapped_task_stores_its_own_items_result(tmp_path, network):
    mapped = map_task(shout)
    env = {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "INDEX", "INDEX": "1"}
    with Job.of_task(mapped, {"word": ["first", "second"]}, tmp_path / "job", network, env) as job:
        job.start()
        assert job.finish().text == "second! from 2"
        assert [pod.wait() for pod in job.all_pods] == [0, 0]
