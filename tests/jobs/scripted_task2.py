"""The scripted loop as a task of Flyte 2."""

import json
import os
from pathlib import Path

import flyte
from flyte.errors import NonRecoverableError
from flyte.models import SerializationContext
from flyte.types import TypeEngine
from flyte.types._type_engine import SimpleTransformer
from flyteidl2.core.literals_pb2 import Literal
from flyteidl2.core.types_pb2 import STRING, LiteralType
from scripted_loop import Text, from_text, loop, to_text

from flytekitplugins_elastic.flyte2 import Elastic

TypeEngine.register(
    SimpleTransformer(
        "Text",
        Text,
        LiteralType(simple=STRING),
        lambda value: Literal(scalar={"primitive": {"string_value": to_text(value)}}),
        lambda literal: from_text(literal.scalar.primitive.string_value),
    )
)
options = json.loads(os.environ.get("SCRIPT_OPTIONS", "{}"))
env = flyte.TaskEnvironment("scripted", image="example.com/train:1", plugin_config=Elastic(**options))


@env.task(report="SCRIPT_REPORT" in os.environ)
def train(greeting: Text) -> Text:
    assert flyte.ctx().action.run_name == "run"
    return loop(greeting, NonRecoverableError, ZeroDivisionError)


def print_command():
    print(json.dumps(train.container_args(SerializationContext("v1", root_dir=Path(__file__).parent))))
