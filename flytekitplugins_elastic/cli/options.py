"""The options that the commands share with kubectl."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from ..cluster.api import Api

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_TIMEOUT = 10.0


def namespace_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not a namespace's name: use at most 63 of a-z, 0-9 and '-'.")
    return text


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?s?", text) or not float(text.removesuffix("s")):
        raise ValueError(f"{text!r} is not a time: use a positive number of seconds, such as 30s.")
    return float(text.removesuffix("s"))


def kubectl_options(command: Command) -> Command:
    """As with kubectl, these may stand before or after the command's name."""

    def remember(ctx: click.Context, option: click.Parameter, value: object) -> None:
        if value is not None:
            ctx.meta[str(option.name)] = value

    options: list[tuple[tuple[str, ...], str, Any, str]] = [
        (
            ("--request-timeout",),
            "SECONDS",
            _seconds,
            f"How long to wait for an answer. [default: {DEFAULT_TIMEOUT:g}]",
        ),
        (("--kubeconfig",), "FILE", str, "[default: $KUBECONFIG, ~/.kube/config, or the pod's credentials]"),
        (("--context",), "NAME", str, "The kubeconfig's context to use."),
        (("-n", "--namespace"), "NAME", namespace_name, "Where tasks run. Flyte names it PROJECT-DOMAIN."),
    ]
    for names, metavar, kind, text in options:
        add = click.option(*names, metavar=metavar, type=kind, help=text, callback=remember, expose_value=False)
        command = add(command)
    return command


def output_option(*forms: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=click.Choice(forms), default=forms[0], show_default=True)


def given(option: str, default: Any = None) -> Any:
    return click.get_current_context().meta.get(option, default)


def connect() -> Api:
    from ..cluster.api import Api

    return Api(given("kubeconfig"), given("context"), given("request_timeout", DEFAULT_TIMEOUT))
