"""No name of a class has two meanings."""

import ast
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "flytekitplugins_elastic"
ONE_IN_EACH_FRONT_END = {"Call", "Elastic", "ElasticTask", "OutputDirectories", "Returned"}
ONE_IN_EACH_STATE_MACHINE = {"_Turn"}
ONE_FOR_EACH_TRAINER = {"_Run"}


def test_classes_share_a_name_only_where_they_play_the_same_part():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    shared = {name for name, count in counts.items() if count > 1}
    assert shared == ONE_IN_EACH_FRONT_END | ONE_IN_EACH_STATE_MACHINE | ONE_FOR_EACH_TRAINER
