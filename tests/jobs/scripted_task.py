"""The scripted loop as a task of Flyte 1."""

import os

from flytekit import task
from flytekit.core.type_engine import SimpleTransformer, TypeEngine
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.models.literals import Literal, Primitive, Scalar
from flytekit.models.types import LiteralType, SimpleType
from scripted_loop import Text, from_text, loop, to_text

from flytekitplugins_elastic import Elastic

TypeEngine.register(
    SimpleTransformer(
        "Text",
        Text,
        LiteralType(simple=SimpleType.STRING),
        lambda value: Literal(scalar=Scalar(primitive=Primitive(string_value=to_text(value)))),
        lambda literal: from_text(literal.scalar.primitive.string_value),
    )
)


@task(task_config=Elastic(nnodes=2))
def train(greeting: Text) -> Text:
    return loop(greeting, ZeroDivisionError, FlyteRecoverableException)


@task(task_config=Elastic(nnodes=2))
def shout(word: str) -> str:
    return f"{word}! from {os.environ['WORLD_SIZE']}"
