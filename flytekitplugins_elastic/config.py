"""`Elastic` and its policies, and the checks that run when a task is defined."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, NoReturn
from urllib.parse import urlsplit

START_METHODS = ("warm", "spawn", "fork", "forkserver")
NPROC_WORDS = ("auto", "gpu", "cpu")
LONGEST_WAIT = 20 * 86400.0
"""For one call that blocks. Sockets, locks and torch's store overflow not far above it."""

_DURATION_KEYS = (
    "timeout",
    "join_timeout",
    "last_call_timeout",
    "close_timeout",
    "read_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
)
_YES, _NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
_TEXT_KEYS = ("etcd_prefix", "ca_cert", "ssl_cert", "ssl_cert_key", "user", "password_file")
_COMMON_KEYS = (*_DURATION_KEYS, "keep_alive_max_attempt")
BUILT_IN_BACKENDS = {
    "c10d": (*_COMMON_KEYS, "is_host", "store_type"),
    "static": (*_COMMON_KEYS, "rank"),
    "etcd-v3": (*_COMMON_KEYS, "protocol", *_TEXT_KEYS),
}


class RestartPolicy(Enum):
    """What Kubernetes does with a pod that fails. The values are flyteidl's."""

    NEVER = 0
    FAILURE = 1
    ALWAYS = 2


class CleanPodPolicy(Enum):
    """Which pods the operator deletes when the job ends. The values are flyteidl's."""

    NONE = 0
    RUNNING = 1
    ALL = 2


@dataclass
class RunPolicy:
    """Kubeflow's run policy."""

    clean_pod_policy: CleanPodPolicy | None = None
    """The default is `RUNNING`, since the pods of a job that has hit a limit would otherwise go on training."""
    ttl_seconds_after_finished: int | None = None
    """How long the finished PyTorchJob is kept."""
    active_deadline_seconds: int | None = None
    """How long the job may run."""
    backoff_limit: int | None = None
    """Pod restarts, summed over all pods, before the job fails. The default is 10 for each pod."""


@dataclass
class Elastic:
    """Runs a task's function in every worker of a torch elastic job. Rank 0's value is the output."""

    nnodes: int | str = 1
    """A count, or `"min:max"`."""
    nproc_per_node: int | str = 1
    """A count, or `"auto"`, `"gpu"` or `"cpu"`, resolved on each node."""
    start_method: str = "warm"
    """`"warm"` forks workers from a process that has torch imported. Or `"spawn"`, `"fork"`, `"forkserver"`."""
    monitor_interval: float = 5
    """Accepted for flytekitplugins-kfpytorch's sake. The agent never polls: it notices an exit at once."""
    max_restarts: int = 0
    """Worker failures that the whole job may recover from. Nodes that come and go spend none."""
    rdzv_configs: dict[str, Any] = field(default_factory=lambda: {"timeout": 900, "join_timeout": 900})
    """torchrun's `--rdzv-conf`. 15 minutes lets a cluster add a machine and pull a large image."""
    increase_shared_mem: bool = True
    """A memory-backed /dev/shm, since DataLoader workers soon fill a container's 64 MiB."""
    run_policy: RunPolicy | None = None
    restart_policy: RestartPolicy = RestartPolicy.FAILURE
    """Kubeflow's own default, never, would fail the job with its first lost pod."""
    rdzv_backend: str = "c10d"
    """Or `"static"`, `"etcd-v3"`, or any name in torch's handler registry."""
    rdzv_endpoint: str | Sequence[str] | None = None
    """Where an outside rendezvous service is, on the cluster: one or several `host:port`."""
    hang_timeout: float | None = None
    """Seconds without `heartbeat()`, `log_metrics` or `checkpoint.save` after which a worker counts as failed."""
    preload: Sequence[str] = ()
    """More libraries for the warm process to import, so that workers need not."""
    log_ranks: Collection[int] | None = None
    """The ranks whose output reaches the console. The default is all."""
    checkpoint_path: str | os.PathLike[str] | None = None
    """A URI or a folder where checkpoints outlive the execution. It may hold `{inputs.NAME}`."""
    log_dir: str | os.PathLike[str] | None = None
    """A folder that keeps each rank's output for each round. On a cluster, it is also stored with the task."""
    may_change: Sequence[str] = ()
    """The inputs, or a script's flags, that may differ from those that the run at `checkpoint_path` began with."""
    standby: bool = False
    """Has the next round's workers do their set-up while this round trains, so that a restart skips it."""

    _subclass_hooks: ClassVar[list[Callable[[type[Elastic]], None]]] = []

    def __post_init__(self) -> None:
        check(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for hook in Elastic._subclass_hooks:
            hook(cls)


def for_every_elastic_class(hook: Callable[[type[Elastic]], None]) -> None:
    """Calls `hook` with `Elastic`, and with each subclass as it is defined."""
    Elastic._subclass_hooks.append(hook)
    hook(Elastic)


@dataclass(frozen=True)
class NodeRange:
    min: int
    max: int

    @classmethod
    def parse(cls, nnodes: object, option: str = "nnodes") -> NodeRange:
        bounds = [_whole_number(part) for part in str(nnodes).split(":")]
        low, high = bounds[0], bounds[-1]
        if len(bounds) > 2 or not low or not high:
            _refuse(option, nnodes, 'use a count of 1 or more, or a range such as "2:4"')
        if low > high:
            _refuse(option, nnodes, f'the minimum comes first, as in "{high}:{low}"')
        return cls(low, high)

    def __str__(self) -> str:
        return f"{self.min}:{self.max}"


@dataclass(frozen=True)
class Timeouts:
    """The durations in `rdzv_configs`, in seconds."""

    join: float = 900
    last_call: float = 30
    close: float = 5
    read: float = 10
    heartbeat: float = 2
    keep_alive_interval: float = 2
    keep_alive_attempts: int = 5

    @property
    def silence(self) -> float:
        """How long a node may say nothing before it counts as lost."""
        return min(self.keep_alive_interval * min(self.keep_alive_attempts, 2**53), LONGEST_WAIT)

    @classmethod
    def parse(cls, configs: Mapping[str, Any]) -> Timeouts:
        given = {
            key: _seconds(f"rdzv_configs[{key!r}]", configs[key], allow_zero=key == "last_call_timeout")
            for key in _DURATION_KEYS
            if key in configs
        }
        short = {key: min(seconds, LONGEST_WAIT) for key, seconds in given.items()}
        attempts = configs.get("keep_alive_max_attempt", cls.keep_alive_attempts)
        return cls(
            join=given.get("join_timeout", given.get("timeout", cls.join)),
            last_call=given.get("last_call_timeout", cls.last_call),
            close=short.get("close_timeout", cls.close),
            read=short.get("read_timeout", cls.read),
            heartbeat=short.get("heartbeat_timeout", cls.heartbeat),
            keep_alive_interval=short.get("keep_alive_interval", cls.keep_alive_interval),
            keep_alive_attempts=parse_count("rdzv_configs['keep_alive_max_attempt']", attempts, least=1),
        )


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    scheme: str = ""

    @classmethod
    def parse_all(cls, given: str | Sequence[str], default_port: int, option: str = "rdzv_endpoint") -> list[Endpoint]:
        """Reads `host`, `host:port`, `[::1]:port` or a URL; several come as a list or between commas."""
        texts = given.split(",") if isinstance(given, str) else given
        if not isinstance(texts, Sequence) or not texts:
            _refuse(option, given, 'use "host:port", or a list of them')
        return [cls._parse(str(text).strip(), default_port, option) for text in texts]

    @classmethod
    def _parse(cls, text: str, default_port: int, option: str) -> Endpoint:
        if "@" in text:  # The value stays out of this message: it holds a password.
            raise ValueError(f"{option} must not hold a login: tasks read FLYTE_ELASTIC_ETCD_USER and _PASSWORD.")
        fix = 'use "host:port", "https://host:port" or, for IPv6, "[address]:port"'
        try:
            url = urlsplit(text if "://" in text else f"//{text}")
            port = default_port if url.port is None else url.port
        except ValueError:
            _refuse(option, text, fix)
        if (
            not url.hostname
            or not port
            or " " in text
            or url.path.strip("/")
            or url.scheme not in ("", "http", "https")
        ):
            _refuse(option, text, fix)
        return cls(url.hostname, port, url.scheme)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_nproc(value: object, option: str = "nproc_per_node") -> int | str:
    if value in NPROC_WORDS:
        return str(value)
    return _whole_number(value) or _refuse(option, value, f"use a count of 1 or more, or {_choices(NPROC_WORDS)}")


def parse_count(option: str, value: object, least: int = 0) -> int:
    count = _whole_number(value)
    if count is None or count < least:
        _refuse(option, value, f"use a whole number, {least} or more")
    return count


def parse_positive(option: str, value: Any, fix: str, allow_zero: bool = False) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        _refuse(option, value, fix)
    return number


def parse_switch(option: str, value: object) -> bool:
    """For a setting that may come as a text, from a variable or from `--rdzv-conf`."""
    if (word := str(value).lower()) not in (*_YES, *_NO):
        _refuse(option, value, "use 1 or 0")
    return word in _YES


def check_bool(option: str, value: object) -> None:
    if value not in (True, False):  # A text such as "no" would count as true.
        _refuse(option, value, "use True or False")


def check_rdzv_configs(backend: str, configs: Mapping[str, Any]) -> None:
    if not isinstance(configs, Mapping):
        _refuse("rdzv_configs", configs, 'use a dict, such as {"join_timeout": 900}')
    known = BUILT_IN_BACKENDS.get(backend)
    if known is None:
        return  # Another handler's keys are its own business.
    if "password" in configs:
        raise ValueError(
            "rdzv_configs must not hold a password, since it is stored with the task: "
            "use 'password_file', or FLYTE_ELASTIC_ETCD_PASSWORD."
        )
    for key in configs:
        if key not in known:
            raise ValueError(f"rdzv_configs has no key {key!r} for the {backend} backend: {suggest(key, known)}.")
    for key, choices in (("store_type", ("tcp",)), ("protocol", ("http", "https"))):
        if configs.get(key, choices[0]) not in choices:
            _refuse(f"rdzv_configs[{key!r}]", configs[key], f"use {_choices(choices)}")
    for key in _TEXT_KEYS:
        if not isinstance(configs.get(key) or "", str | os.PathLike):
            _refuse(f"rdzv_configs[{key!r}]", configs[key], "use a text")
    parse_switch("rdzv_configs['is_host']", configs.get("is_host", False))
    parse_count("rdzv_configs['rank']", configs.get("rank", 0))
    Timeouts.parse(configs)


def check_standby(standby: bool, backend: str) -> None:
    if standby and backend not in BUILT_IN_BACKENDS:
        fix = f"the {backend} backend picks a round's nodes only as it starts, so use {_choices(BUILT_IN_BACKENDS)}"
        _refuse("standby", standby, fix)


def check(config: Elastic) -> None:
    """Raises a `ValueError` that names the first wrong option and its fix."""
    parse_nproc(config.nproc_per_node)
    parse_count("max_restarts", config.max_restarts)
    _seconds("monitor_interval", config.monitor_interval)
    if config.hang_timeout is not None:
        _seconds("hang_timeout", config.hang_timeout)
    if config.start_method not in START_METHODS:
        _refuse("start_method", config.start_method, suggest(config.start_method, START_METHODS))
    if not _is_collection(config.preload, lambda name: isinstance(name, str) and _is_module_name(name)):
        _refuse("preload", config.preload, 'use a tuple of module names, such as ("transformers",)')
    if config.preload and config.start_method not in ("warm", "forkserver"):
        _refuse("preload", config.preload, 'it needs start_method="warm" or "forkserver"')
    if config.log_ranks is not None and not _is_collection(config.log_ranks, lambda r: type(r) is int and r >= 0):
        _refuse("log_ranks", config.log_ranks, "use a list of ranks, such as [0]")
    check_bool("increase_shared_mem", config.increase_shared_mem)
    check_bool("standby", config.standby)
    if config.checkpoint_path is not None:
        _check_checkpoint_path(config.checkpoint_path)
    if not _is_collection(config.may_change, _is_input_or_flag):
        _refuse("may_change", config.may_change, 'use a list with one name in each item, such as ["steps"]')
    if (path := config.log_dir) is not None and (not _is_path(path) or re.match(r"\w\w+:/", os.fspath(path))):
        _refuse("log_dir", path, 'use a local folder, such as "logs". On a cluster it is stored with the task')
    if path is not None and "{inputs." in os.fspath(path):
        _refuse("log_dir", path, "it takes no inputs, and each job gets a folder of its own inside it")
    _check_rendezvous(config)
    _check_policies(config)


def _check_checkpoint_path(path: str | os.PathLike[str]) -> None:
    example = 'such as "s3://runs/{inputs.name}"'
    if not _is_path(path) or (text := os.fspath(path)).endswith("://"):
        _refuse("checkpoint_path", path, f"use a URI or a folder, {example}")
    if re.search(r"[{}]", re.sub(r"\{[^{}]*\}", "", text)):
        _refuse("checkpoint_path", path, f"put each input in one pair of braces, {example}")
    if re.match(r"\w\w+:/(?!/)", text):  # It would be a local folder, which ends with its pod.
        _refuse("checkpoint_path", path, f"a URI needs two slashes, and a Path drops one, so use a text {example}")
    if text.startswith(("memory://", "elastic-agent://")):
        _refuse("checkpoint_path", path, f"that store ends with the job, so use a URI or a folder, {example}")


def _check_rendezvous(config: Elastic) -> None:
    nodes, backend = NodeRange.parse(config.nnodes), config.rdzv_backend
    if not isinstance(backend, str) or not backend:
        _refuse("rdzv_backend", backend, f"use {_choices(BUILT_IN_BACKENDS)}, or a name in torch's registry")
    if backend == "static" and nodes.min != nodes.max:
        _refuse("nnodes", config.nnodes, 'the static backend has a fixed size, so use a count or rdzv_backend="c10d"')
    if backend == "etcd-v3" and config.start_method == "fork":
        _refuse("start_method", "fork", 'a connection to etcd does not survive a fork, so use "warm"')
    check_standby(config.standby, backend)
    check_rdzv_configs(backend, config.rdzv_configs)
    if config.rdzv_endpoint is not None and backend in BUILT_IN_BACKENDS:
        Endpoint.parse_all(config.rdzv_endpoint, default_port=1)
        if backend != "etcd-v3":
            fix = f'{backend} runs on the first node, so leave it out or use rdzv_backend="etcd-v3"'
            _refuse("rdzv_endpoint", config.rdzv_endpoint, fix)


def _check_policies(config: Elastic) -> None:
    # Policies are read by name, so that those of flytekitplugins-kfpytorch work too.
    if getattr(config.restart_policy, "name", None) not in RestartPolicy.__members__:
        _refuse("restart_policy", config.restart_policy, "use a RestartPolicy, such as RestartPolicy.FAILURE")
    policy = config.run_policy
    if policy is None:
        return
    if not hasattr(policy, "backoff_limit"):
        _refuse("run_policy", policy, "use a RunPolicy, such as RunPolicy(backoff_limit=20)")
    clean = policy.clean_pod_policy
    if clean is not None and getattr(clean, "name", None) not in CleanPodPolicy.__members__:
        _refuse("clean_pod_policy", clean, "use a CleanPodPolicy, such as CleanPodPolicy.ALL")
    for option in ("ttl_seconds_after_finished", "active_deadline_seconds", "backoff_limit"):
        if getattr(policy, option) is not None:
            parse_count(option, getattr(policy, option))


def _whole_number(value: object) -> int | None:
    text = str(value).strip()
    return int(text) if text.isdecimal() else None


def _seconds(option: str, value: Any, allow_zero: bool = False) -> float:
    return parse_positive(option, value, "use a positive number of seconds", allow_zero)


def _is_input_or_flag(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"-*\w[\w.+-]*", name))


def _is_collection(value: object, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes) and all(map(accepts, value))


def _is_path(value: object) -> bool:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(text, str) and bool(text.strip()) and "\0" not in text


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _choices(words: Collection[str]) -> str:
    return " or ".join(map(repr, words))


def suggest(word: object, known: Sequence[str]) -> str:
    return f"use {_choices(difflib.get_close_matches(str(word), known, n=1) or known)}"


def _refuse(option: str, value: object, fix: str) -> NoReturn:
    raise ValueError(f"{option}={value!r} is not valid: {fix}.")
