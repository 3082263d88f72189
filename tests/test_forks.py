"""The programs that tests start as forks see what a new interpreter sees."""

import json
import os
import sys
import tempfile

import forks
import programs
import pytest
from testbed import Pod

DESCRIBE = """
    import json, os, psutil, resource, socket, sys
    was_forked = "torch" in sys.modules
    front_end = [name for name in sys.modules if name.startswith(("flytekit.", "flytekitplugins_elastic.flyte"))]
    seen = {
        "arguments": [sys.argv, sys.orig_argv, __file__, __name__, sys.path],
        "variables": {name: value for name, value in os.environ.items() if "TEST_" not in name},
        "mark": psutil.Process().environ()["TEST_MARK"] == os.environ["TEST_MARK"],
        "process": [os.getppid(), os.getcwd(), os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)],
        "machine": [socket.gethostname(), sorted(name for _, name in socket.if_nameindex()), os.listdir("/dev/shm")],
        "loaded": front_end,
    }
    print(json.dumps([was_forked, seen]))
    sys.exit(3)
"""


@pytest.mark.parametrize("is_a_pod", [False, True], ids=["program", "pod"])
def test_a_fork_sees_the_same(tmp_path, network, is_a_pod):
    script = programs.write(tmp_path / "code/describe.py", DESCRIBE, "")

    def describe(**env):
        if not is_a_pod:
            return json.loads(programs.run(script, "a b", cwd=tmp_path, env=env, status=3))
        command = [*network.attach("pod", True, tempfile.mkdtemp(dir=tmp_path)), sys.executable, script]
        pod = Pod("pod", [*map(str, command)], os.environ | env, tmp_path, tmp_path / "log")
        assert pod.process.wait() == 3, pod.output
        return json.loads(pod.output)

    (was_forked, fork), (cold_was_forked, cold) = describe(), describe(**{forks.COLD: "1"})
    assert fork == cold
    assert (was_forked, cold_was_forked) == (True, False)
    assert describe(TORCH_LOGS="recompiles")[0] is False


def test_a_programs_warm_process_is_a_fork_and_its_child(tmp_path):
    source = """
        import psutil

        @task(task_config=Elastic(nproc_per_node=2))
        def look() -> str:
            import torch
            warm = psutil.Process().parent().parent()
            return f"{'fork_server' in sys.modules} {torch.get_num_threads()} {warm.ppid()}"

        if __name__ == "__main__":
            assert (seen := look()) == f"True 1 {os.getpid()}", seen
    """
    programs.run(programs.write(tmp_path / "wf.py", source))
