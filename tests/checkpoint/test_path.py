"""`checkpoint_path`, and outputs that come from checkpoints."""

import dataclasses
import os
import re
import signal
from pathlib import Path

import fsspec
import pytest
from checkpoint_servers import Cluster, in_folder, loaded_steps, save
from flytekit import FlyteDirectory, FlyteFile, task, workflow
from programs import Program, write

from flytekitplugins_elastic import Elastic, WorkerFailedError, checkpoint
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation, Claimant
from flytekitplugins_elastic.checkpoint.server import service
from flytekitplugins_elastic.checkpoint.server.blob import claim


def test_ctrl_c_and_a_second_run_go_on_and_a_rival_is_refused(tmp_path):
    source = """
        import torch.distributed as dist
        from flytekitplugins_elastic import checkpoint

        @task(task_config=Elastic(nnodes=2, checkpoint_path="runs/{inputs.name}", may_change=["waits"]))
        def train(name: str, waits: bool) -> int:
            dist.init_process_group("gloo")
            step = (checkpoint.load() or 0) + 1
            checkpoint.save(step, step=step, per_rank=dist.get_rank())
            dist.barrier()
            print("saved")
            time.sleep(600 * waits)
            return step

        if __name__ == "__main__":
            print("ends at", train(name="a", waits=len(sys.argv) > 1))
    """
    script = write(tmp_path / "wf.py", source)
    with Program(script, "waits", cwd=tmp_path) as first:
        first.read_until("saved")
        with Program(script, cwd=tmp_path) as rival:
            assert re.search(rf"{tmp_path}/runs/a is in use by the job \w+/train", " ".join(rival.finish(1).split()))
        first.process.send_signal(signal.SIGINT)
        assert "the newest stored step is 1" in first.finish(-signal.SIGINT)
    with Program(script, cwd=tmp_path) as second:
        output = second.finish()
    assert f"resuming from step 1 in the blob store, at {tmp_path}/runs/a/step-" in output
    assert "ends at 2" in output and "waiting to see" not in output
    assert len(list(tmp_path.glob("runs/a/step-000000000002-*/manifest.json"))) == 1


@pytest.fixture
def claimed(minio, monkeypatch):
    assert claim.LAPSE + claim.RENEWAL_INTERVAL < 30
    monkeypatch.setattr(claim, "LAPSE", 2)
    monkeypatch.setattr(service, "RENEWAL_INTERVAL", 0.1)
    folder, s3 = minio.new_bucket(), minio.filesystem()
    return lambda *who: BlobLocation(lambda _: s3, folder, claimant=Claimant(*who))


def test_a_dead_jobs_claim_lapses_and_its_nodes_all_share_one(claimed):
    with Cluster(claimed("dead")) as cluster:
        save(cluster.start_round(*(nodes := cluster.new_nodes(2))), 1)
        nodes[0].flush().result()
    with Cluster(claimed("next")) as cluster:
        assert loaded_steps(cluster.start_round(cluster.new_node())) == [1]


def test_a_retry_takes_over_at_once_and_its_earlier_attempt_can_store_no_more(claimed, caplog):
    with (
        Cluster(claimed("first", "attempt 1")) as first,
        Cluster(claimed("second", "attempt 2", "attempt 1")) as second,
    ):
        ranks = first.start_round(zombie := first.new_node())
        (rank,) = second.start_round(retry := second.new_node())
        save(ranks, 9)
        zombie.flush().result()
        retry.release().result()
        zombie.flush().result()
        assert rank.steps() == []
    assert re.search("has not reached the blob store: second has taken .* over", caplog.text)
    assert "waiting to see" not in caplog.text


def test_a_folder_that_cannot_be_written_is_an_error_before_any_training(tmp_path):
    (tmp_path / "file").touch()
    location = in_folder(tmp_path / "file/run", claimant=Claimant("job"))
    with Cluster(location) as cluster, pytest.raises(RuntimeError, match=f"{tmp_path}/file/run"):
        cluster.new_node()


def test_a_path_with_a_wrong_input_is_refused(tmp_path):
    def train(name: str) -> None:
        pass

    with pytest.raises(ValueError, match=re.escape("there is no {inputs.nmae}: use {inputs.name}")):
        task(task_config=Elastic(checkpoint_path="s3://runs/{inputs.nmae}"))(train)
    with pytest.raises(ValueError, match="checkpoint_path='' is not valid"):
        Elastic(checkpoint_path="")
    for name in ("", "../other"):
        with pytest.raises(Exception, match=f"checkpoint_path cannot use name={name!r}"):
            task(task_config=Elastic(checkpoint_path=tmp_path / "{inputs.name}"))(train)(name=name)


@dataclasses.dataclass
class Results:
    file: FlyteFile
    note: str


def test_a_persisted_step_and_agent_files_are_outputs(standalone):
    @task(task_config=Elastic(nproc_per_node=2))
    def train() -> tuple[FlyteDirectory, FlyteFile, list[FlyteFile], FlyteDirectory, Results]:
        checkpoint.save({"step": 3}, step=3, per_rank=os.environ["RANK"])
        fsspec.filesystem("elastic-agent").pipe_file("all/best.ckpt", b"weights")
        best = "elastic-agent://all/best.ckpt"
        folders = FlyteDirectory(checkpoint.persist("best")), FlyteDirectory("elastic-agent://all")
        return folders[0], FlyteFile(best), [best], folders[1], Results(FlyteFile(best), best)

    @task
    def read(
        step: FlyteDirectory, file: FlyteFile, files: list[FlyteFile], folder: FlyteDirectory, more: Results
    ) -> str:
        paths = (file, files[0], Path(folder, "best.ckpt"), more.file)
        return f"{checkpoint.load(source=step)} { ({Path(path).read_text() for path in paths}) } {more.note}"

    @workflow
    def both() -> str:
        step, file, files, folder, more = train()
        return read(step=step, file=file, files=files, folder=folder, more=more)

    assert both() == "{'step': 3} {'weights'} elastic-agent://all/best.ckpt"


def test_an_agent_file_that_is_returned_and_was_never_written_is_an_error():
    @task(task_config=Elastic())
    def train() -> FlyteFile:
        return FlyteFile("elastic-agent://best.ckpt")

    with pytest.raises(WorkerFailedError, match="returns elastic-agent://best.ckpt, and no such file had been"):
        train()
