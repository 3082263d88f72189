"""What a run was started with, in a form that can be compared and gives no text away."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

INPUTS_FILE = "inputs.json"


class Input(Struct, frozen=True, omit_defaults=True):
    digest: str
    shown: str | None = None
    """The value itself, where it is no secret."""
    is_plain: bool = True
    """False if it holds something that the digest leaves out, such as a file."""


class StoredInputs(Struct):
    format: int
    salt: str
    inputs: dict[str, Input]


@dataclass(frozen=True)
class RunInputs:
    values: Mapping[str, Input] = field(default_factory=dict)
    may_change: tuple[str, ...] = ()
    has_arguments: bool = False
    """A flag that is left out takes another value. An input that the task no longer has takes none."""
    is_command_line: bool = False
    """Which spelling of the option a message gives."""

    def is_allowed_to_change(self, name: str) -> bool:
        """A name covers its fields too, and a flag may be spelt with or without its dashes."""
        return any(f"{bare_name(name)}.".startswith(f"{bare_name(allowed)}.") for allowed in self.may_change)


def bare_name(name: str) -> str:
    return name.lstrip("-").replace("-", "_")
