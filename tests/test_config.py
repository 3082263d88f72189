import dataclasses
import re
from pathlib import Path

import pytest
from flytekitplugins import kfpytorch

from flytekitplugins_elastic import Elastic, ElasticScript, RunPolicy
from flytekitplugins_elastic.config import Endpoint, NodeRange, Timeouts
from flytekitplugins_elastic.system import limits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nnodes": 0}, "nnodes=0 is not valid: use a count of 1 or more"),
        ({"nnodes": "4:2"}, "nnodes='4:2' is not valid: the minimum comes first, as in \"2:4\""),
        ({"nnodes": "1:2:3"}, "nnodes="),
        ({"nnodes": True}, "nnodes="),
        ({"nnodes": 1.5}, "nnodes="),
        ({"nproc_per_node": "gpus"}, "'auto' or 'gpu' or 'cpu'"),
        ({"nproc_per_node": 0}, "nproc_per_node=0"),
        ({"start_method": "spwan"}, "start_method='spwan' is not valid: use 'spawn'."),
        ({"max_restarts": -1}, "max_restarts=-1"),
        ({"monitor_interval": 0}, "monitor_interval=0"),
        ({"hang_timeout": float("nan")}, "hang_timeout=nan"),
        ({"rdzv_configs": {"join_timout": 5}}, "no key 'join_timout' for the c10d backend: use 'join_timeout'"),
        ({"rdzv_configs": {"join_timeout": "soon"}}, "rdzv_configs['join_timeout']='soon'"),
        ({"rdzv_configs": {"store_type": "file"}}, "use 'tcp'"),
        ({"rdzv_backend": "static", "nnodes": "2:4"}, "fixed size"),
        ({"rdzv_endpoint": "etcd:2379"}, 'use rdzv_backend="etcd-v3"'),
        ({"rdzv_backend": "etcd-v3", "rdzv_endpoint": "etcd:port"}, 'use "host:port"'),
        ({"rdzv_backend": "etcd-v3", "start_method": "fork"}, 'use "warm"'),
        ({"preload": "transformers"}, 'such as ("transformers",)'),
        ({"preload": ["a"], "start_method": "spawn"}, 'needs start_method="warm"'),
        ({"log_ranks": 0}, "such as [0]"),
        ({"log_dir": "s3://logs"}, "use a local folder"),
        ({"log_dir": "logs/{inputs.name}"}, "it takes no inputs"),
        ({"checkpoint_path": "ck/{inputs.x"}, "one pair of braces"),
        ({"checkpoint_path": "ck/{{inputs.x}}"}, "one pair of braces"),
        ({"checkpoint_path": Path("s3://runs/first")}, "a Path drops one"),
        ({"checkpoint_path": "memory://run"}, "that store ends with the job"),
        ({"checkpoint_path": "s3://"}, "use a URI or a folder"),
        ({"checkpoint_path": " "}, "use a URI or a folder"),
        ({"increase_shared_mem": "no"}, "increase_shared_mem='no' is not valid: use True or False"),
        ({"standby": "no"}, "standby='no' is not valid: use True or False"),
        ({"standby": True, "rdzv_backend": "etcd-v2"}, "picks a round's nodes only as it starts"),
        ({"may_change": "steps"}, 'such as ["steps"]'),
        ({"may_change": ["steps,lr"]}, "one name in each item"),
        ({"hang_timeout": True}, "hang_timeout=True"),
        ({"rdzv_configs": {"is_host": "maybe"}}, "rdzv_configs['is_host']='maybe'"),
        ({"rdzv_backend": "static", "rdzv_configs": {"rank": "first"}}, "rdzv_configs['rank']='first'"),
        ({"rdzv_backend": "etcd-v3", "rdzv_configs": {"ca_cert": True}}, "rdzv_configs['ca_cert']=True"),
        ({"restart_policy": "never"}, "RestartPolicy.FAILURE"),
        ({"run_policy": RunPolicy(backoff_limit=-1)}, "backoff_limit=-1"),
    ],
)
def test_a_wrong_option_is_named_with_its_fix(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Elastic(**options)


@pytest.mark.parametrize(
    "options", [{"rdzv_configs": {"password": "hunter2"}}, {"rdzv_endpoint": "https://me:hunter2@etcd:2379"}]
)
def test_a_password_is_refused_and_not_repeated(options):
    with pytest.raises(ValueError, match="FLYTE_ELASTIC_ETCD") as error:
        Elastic(rdzv_backend="etcd-v3", **options)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ["--lr={inputs.lr"]}, "mistyped placeholder"),
        ({"args": ["{inputs.lr:.3f}"]}, "mistyped placeholder"),
        ({"args": ["{{.inputs.lr}}"]}, "mistyped placeholder"),
        ({"args": {"--lr": 1}}, "use a list"),
        ({"pass_local_rank": "no"}, "use True or False"),
        ({"task_config": kfpytorch.Elastic()}, "use this package's Elastic"),
        ({"retry": 3}, "no option 'retry'"),
        ({"nnodes": 2}, "use task_config=Elastic(nnodes=...)"),
    ],
)
def test_a_wrong_option_of_a_script_is_named_with_its_fix(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ElasticScript("train", executable="true", inputs={"lr": float}, **options)


def test_a_script_keeps_what_task_would():
    options = {"args": ["{{inputs.lr}}", "${inputs.lr}", '{"lr": {inputs.lr}}'], "inputs": {"lr": float}}
    cache = {"cache": True, "cache_version": "1", "cache_ignore_input_vars": ("lr",)}
    script = ElasticScript("train", executable="true", labels={"a": "b"}, enable_deck=True, **options, **cache)
    assert (script.metadata.cache_ignore_input_vars, script.metadata.labels) == (("lr",), {"a": "b"})


def test_another_handlers_keys_are_not_checked():
    assert Elastic(rdzv_backend="mine", rdzv_configs={"colour": "red"}).rdzv_configs == {"colour": "red"}


def test_one_node_has_three_spellings():
    assert NodeRange.parse(1) == NodeRange.parse("1") == NodeRange.parse("1:1") == NodeRange(1, 1)


def test_the_first_eight_fields_are_the_incumbents():
    theirs = dataclasses.asdict(kfpytorch.Elastic()) | {"start_method": "warm"}
    assert list(dataclasses.asdict(Elastic()).items())[:8] == list(theirs.items())


def test_timeout_stands_in_for_join_timeout():
    assert Timeouts.parse({"timeout": 7}).join == 7
    assert Timeouts.parse({"timeout": 7, "join_timeout": "9"}).join == 9
    assert Timeouts.parse({}).silence < 15


def test_endpoints_in_every_form():
    expected = [Endpoint("a", 1), Endpoint("b", 2379), Endpoint("::1", 3, "https"), Endpoint("c", 4, "http")]
    texts = ["a:1", "b", "https://[::1]:3", "http://c:4/"]
    assert Endpoint.parse_all(texts, 2379) == Endpoint.parse_all(", ".join(texts), 2379) == expected
    assert str(expected[2]) == "[::1]:3"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}),
    ],
)
def test_a_containers_cpu_limit_counts(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / "own").write_text(membership)
    assert limits.usable_cpus() == 64
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.usable_cpus() == 1
