"""`flyte-elastic run`."""

from __future__ import annotations

import os
import signal

import click

from ..sigterm import exit_on_sigterm


class _Verbatim(click.Command):
    """The words are torchrun's and the script's, so click must not read any of them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = list(args)
        return []


@click.command(cls=_Verbatim)
def run(words: list[str]) -> None:
    """Runs a program as torchrun does, with no Flyte."""
    exit_on_sigterm()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Until the agent takes it over. click would exit with 1, and an import may turn it into another error.
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    from ..launcher.main import main

    click.get_current_context().exit(main(words))
