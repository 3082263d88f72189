"""A Trainer's standby gets as far as its wrapped model, and a fault then changes no bit."""

import json
import logging
import time

import pytest
import trainers
from standing_by import train_beside_standbys

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.system.log import logger


class FaultOnceReady(logging.Handler):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.lines, self.paused_at = folder, [], None

    def emit(self, record):
        self.lines.append(line := record.getMessage())
        is_ready = "the standby workers take" in line and "not paused yet" not in line
        if not self.paused_at and (is_ready or "standby workers are discarded" in line):
            self.paused_at = time.time()
            (self.folder / "hold").unlink()


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("library", "variant", "nodes", "wrappers"),
    [
        ("lightning", "", 1, ["ahead"]),
        long("lightning", "", 3, ["ahead"]),
        long("lightning", "FSDP2", 1, []),
        long("lightning", "logs", 1, ["after"]),
        long("lightning", "counts steps", 1, ["after"]),
        long("lightning", "setup", 1, ["after"]),
        long("lightning", "first run", 1, ["ahead", "after"]),
        long("transformers", "", 1, ["ahead"]),
        long("transformers", "bf16", 3, ["ahead"]),
        long("transformers", "freezes", 1, ["ahead", "after"]),
        long("transformers", "DDP's options", 1, ["ahead", "after"]),
        long("transformers", "second run", 3, ["ahead", "after"]),
    ],
)
def test_a_fault_changes_no_bit(tmp_path, library, variant, nodes, wrappers):
    if library == "transformers":
        trainers.gpt2(tmp_path / "base")
        (tmp_path / "texts.txt").write_text("".join(f"{row} {row % 7} {row % 5} 3\n" for row in range(30)))
    workers = 2 if nodes == 1 else 1

    def train(name, config):
        inputs = {"folder": str(tmp_path / name), "library": library, "variant": variant}
        result = json.loads(train_beside_standbys.with_config(config)(**inputs))
        files = {str(path.relative_to(tmp_path / name)) for path in (tmp_path / name / "out").rglob("*")}
        return result, {file for file in files if "tfevents" not in file}

    for name in ("calm", "struck"):
        (tmp_path / name).mkdir()
    expected, expected_files = train("calm", Elastic(nproc_per_node=nodes * workers))
    for name in ("hold", "fault"):
        (tmp_path / "struck" / name).touch()
    logger.addHandler(log := FaultOnceReady(tmp_path / "struck"))
    try:
        found, files = train("struck", Elastic(nodes, workers, max_restarts=1, standby=True))
    finally:
        logger.removeHandler(log)
    assert "round 2 starts from standby workers" in log.lines, log.lines
    assert any("paused at its first use of checkpoint" in line for line in log.lines), log.lines
    assert (found["weights"], files) == (expected["weights"], expected_files)
    assert ["ahead" if at < log.paused_at else "after" for at in found["wrapped_at"]] == wrappers
