"""`python -m benchmarks [SUITE[:CASE]...]`, on a machine that is doing nothing else."""

import argparse
import subprocess
import sys

SUITES = (
    "real",
    "saves",
    "standby",
    "streams",
    "launch",
    "run",
    "metrics",
    "trace",
    "nodes",
    "scale",
    "checkpoints",
    "peers",
    "shards",
    "goodput",
    "trainers",
    "predict",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
parser.add_argument("--repeats", type=int, default=3)
options = parser.parse_args()
if unknown := {name.partition(":")[0] for name in options.suites} - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()!r}")
for name in options.suites or SUITES:
    print(f"\n## {name}", flush=True)
    suite, *case = name.split(":", 1)
    # Each in a new process, since some fork and others start threads.
    call = f"import benchmarks.{suite} as s; s.main({options.repeats}, *{case})"
    subprocess.run([sys.executable, "-c", call], check=True)
