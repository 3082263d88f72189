"""torchrun's flags and our own. It imports no torch, so that the warm process can start first."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any

from ..config import START_METHODS, parse_switch

REFUSED = {
    "event-log-handler": "set FLYTE_ELASTIC_EVENTS to a file, which gets each event as a line of JSON",
    "logs-specs": "use --log-dir with --redirects or --tee",
    "duplicate-stdout-filters": "use --tee, and filter its files",
    "duplicate-stderr-filters": "use --tee, and filter its files",
    "numa-binding": "use --no-python with a script that starts the program under numactl",
    "signals-to-handle": "it handles SIGTERM and SIGINT. Under Slurm, use --signal=TERM@60",
    "virtual-local-rank": "let the program pick its device by LOCAL_RANK",
}
"""torchrun's flags that have no counterpart here, each with what to do instead."""
_HARMLESS = {
    "event-log-handler": "null",
    "logs-specs": "default",
    "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "virtual-local-rank": False,
}
"""Those that have a default, which asks for nothing."""


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Raises a `ValueError` for a wrong variable, and exits for a wrong flag."""
    flags = (parser := new_parser()).parse_args(words)
    for name, fix in REFUSED.items():
        if (value := getattr(flags, name.replace("-", "_"))) and value != _HARMLESS.get(name):
            parser.error(f"--{name} is not supported: {fix}.")
    if flags.module and flags.no_python and not flags.run_path:
        parser.error("--module needs Python, so leave --no-python out.")
    return flags


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flyte-elastic run",
        usage="%(prog)s [options] SCRIPT [the script's arguments]",
        description="Runs a program as torchrun does. Each --some-flag takes its default from PET_SOME_FLAG.",
    )
    group: Any = parser.add_argument_group("torchrun's options")

    def add(name: str, text: str, default: Any = None, short: str = "", **options: Any) -> None:
        spellings = dict.fromkeys(filter(None, (short, f"--{name}", f"--{name.replace('-', '_')}")))
        given = os.environ.get(variable := f"PET_{name.replace('-', '_').upper()}")
        if default is False:
            options |= {"action": "store_true", "default": parse_switch(variable, given or False)}
        elif default == []:
            options |= {"action": "append", "default": [given] if given else []}
        else:
            options |= {"default": given or default, "metavar": options.get("metavar", name.rpartition("-")[2].upper())}
        group.add_argument(*spellings, help=text, **options)

    add("nnodes", "A count of nodes, or MIN:MAX.", "1")
    add("nproc-per-node", "A count of workers, or auto, cpu or gpu.", "1", metavar="N")
    add("max-restarts", "Worker failures that the whole job may recover from.", "0", metavar="N")
    add("standalone", "Runs one node, whatever the rendezvous options say.", False)
    add("rdzv-backend", "static, c10d, etcd-v3, or a name in torch's registry.", "static")
    add("rdzv-endpoint", "Where the nodes meet, as HOST:PORT.")
    add("rdzv-id", "The job's name, which is the same on all its nodes.")
    add("rdzv-conf", "KEY=VALUE,... for the rendezvous.", "")
    add("node-rank", "This node's place among the nodes.")
    add("master-addr", "Where the nodes meet, without --rdzv-endpoint.", "127.0.0.1")
    add("master-port", "Its port.", "29500")
    add("local-addr", "The address at which other nodes reach this one.")
    add("module", "Runs SCRIPT as a module, as python -m does.", False, "-m")
    add("no-python", "Runs SCRIPT as an executable.", False)
    add("run-path", "Runs SCRIPT as a Python file, even with -m or --no-python.", False)
    add("start-method", "Where workers come from. The default is warm.", "warm", choices=START_METHODS)
    add("role", "The workers' ROLE_NAME.", "default")
    add("log-dir", "The folder for --redirects and --tee.")
    add("redirects", "Streams that go to files: 1 for stdout, 2 for stderr, 3 for both, or LOCAL_RANK:N,...", "0", "-r")
    add("tee", "Streams that go to files and to the console, in the same form.", "0", "-t")
    add("local-ranks-filter", "The local ranks whose output reaches the console, as 0,1.", "", metavar="RANKS")
    add("shutdown-timeout", "Seconds that workers get after SIGTERM.", os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"))
    add("monitor-interval", "Has no effect, since an exit is noticed at once.", "0.1")
    for name in REFUSED:
        add(name, argparse.SUPPRESS, False if _HARMLESS.get(name) is False else None)

    group = parser.add_argument_group("options of its own")
    add("min-nodes", "Lets a job whose --nnodes is a count go on with this many.", metavar="N")
    add("checkpoint-path", "A URI or a folder where checkpoints are stored, and resumed from.")
    add(
        "may-change",
        "The script's flags that may differ from those that the run began with, as a,b.",
        [],
        metavar="FLAGS",
    )
    add("hang-timeout", "Seconds without progress after which a worker counts as failed.")
    add("standby", "Has the next round's workers do their set-up while this round trains.", False)
    add("preload", "Modules for the warm process to import, as a,b.", "", metavar="MODULES")
    add("report", "An HTML file that the node with rank 0 keeps up to date.", metavar="FILE")
    add("pass-local-rank", "Gives the script --local-rank=N, as torch.distributed.launch does.", False)
    add("with-etcd", "Starts an etcd on loopback, and prints the line that joins a second agent.", False)
    parser.add_argument("script", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
