"""Whole jobs whose steps diverge, or cannot be stored."""

import os

import programs
import pytest
from servers import unused_port

RUN = "flyte-elastic", "run", "--checkpoint-path=run", "--report=report.html"


def test_a_failure_that_follows_nan_goes_back_and_the_report_shows_it(tmp_path):
    source = """
        import math, os
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from flytekitplugins_elastic import checkpoint

        dist.init_process_group("gloo")
        mesh, is_unlucky = init_device_mesh("cpu", (2,)), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        mask, weights = (distribute_tensor(torch.tensor([0, x]), mesh, [Shard(0)]) for x in (-math.inf, 0.0))
        checkpoint.load(into=(state := {"mask": mask, "weights": weights, "step": 0}))
        for step in range(state["step"] + 1, 13):
            weights.to_local().add_(math.nan if is_unlucky and (step, dist.get_rank()) == (5, 1) else 1)
            checkpoint.save(state | {"step": step}, step=step)
            if step == 3:
                checkpoint.persist()
            dist.barrier()
        assert weights.full_tensor().tolist() == [12, 12]
    """
    programs.write(tmp_path / "train.py", source, "")
    output = programs.run(*RUN, "--nproc-per-node=2", "--max-restarts=1", "train.py", cwd=tmp_path)
    assert "step 12 has NaN or infinity in state['weights'], where earlier steps had none: going back to" in output
    report = (tmp_path / "report.html").read_text()
    assert "<b>Succeeded</b>" in report and "<h2>Diverged steps</h2>" in report and "step 12 has NaN" in report


@pytest.mark.skipif(os.geteuid() != 0, reason="a disk of its own needs root")
def test_a_job_whose_last_step_does_not_fit_on_the_disk_fails_on_every_node(tmp_path):
    source = """
        import torch
        from flytekitplugins_elastic import checkpoint

        checkpoint.save(torch.ones(2**20), step=1)
    """
    programs.write(tmp_path / "train.py", source, "")
    two_nodes_on_a_small_disk = """
        mkdir run && mount -t tmpfs -o size=1m disk run || exit
        for rank in 0 1; do ("$@" --node-rank=$rank train.py; echo "status $?") & done; wait
    """
    flags = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={unused_port()}", "--max-restarts=3"
    output = programs.run("unshare", "--mount", "sh", "-c", two_nodes_on_a_small_disk, "-", *RUN, *flags, cwd=tmp_path)
    assert output.count("status 1") == 2, output
    assert output.count("the job has failed: The workers have finished, but their last checkpoint is not stored") == 2
    assert "No space left on device" in output and "round 2" not in output
    assert "<b>Failed</b>" in (tmp_path / "report.html").read_text()
