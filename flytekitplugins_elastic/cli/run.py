"""`flyte-elastic run`."""

from __future__ import annotations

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
    from ..launcher.main import main

    click.get_current_context().exit(main(words))
