"""Which failures Flyte 2 is told to retry."""

import programs
from scripted import ScriptedJob


def test_a_job_whose_pods_have_no_gpus_is_retried(tmp_path, network):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    with ScriptedJob(tmp_path, network, {}, 2, env=env, flyte=2, nproc_per_node="gpu").job as job:
        job.start()
        verdict = job.finish()
    assert verdict.recoverable and "found no GPU" in verdict.error.message


def test_one_nodes_trouble_is_retried_and_a_mistake_in_the_task_is_not(tmp_path):
    source = """
        def train() -> None:
            raise SetupError("it is written wrongly")

        if __name__ == "__main__":
            for nproc in ("gpu", 1):
                try:
                    flyte.TaskEnvironment(f"env_{nproc}", plugin_config=Elastic(1, nproc)).task(train)()
                except flyte.errors.RuntimeUserError as error:
                    print(f"{type(error).__name__}: {error}")
    """
    header = """
import flyte, flyte.errors
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.flyte2 import Elastic
"""
    env = {"CUDA_VISIBLE_DEVICES": "", "DO_NOT_TRACK": "1", "HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    output = programs.run(programs.write(tmp_path / "wf.py", source, header), env=env, cwd=tmp_path)
    assert 'RuntimeUserError: nproc_per_node="gpu" found no GPU' in output
    assert "NonRecoverableError: it is written wrongly" in output
