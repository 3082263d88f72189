"""`flyte-elastic`. Each command imports what it needs, so that `--help` answers at once."""

from __future__ import annotations

from typing import Any

import click

from ..cluster.errors import ClusterError, ForbiddenError, NotFoundError, UnreachableError
from . import checkpoint, display, doctor, render, run, scale, status
from .options import kubectl_options

EXIT_CODES = {UnreachableError: 3, ForbiddenError: 4, NotFoundError: 5}
"""Any other failure gives 1, and click gives 2 for wrong usage."""


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ClusterError as error:
            hint = ". Ask an admin: plugin/rbac has the roles." if isinstance(error, ForbiddenError) else ""
            click.echo(f"Error: {display.one_line(error)}{hint}", err=True)
            ctx.exit(EXIT_CODES.get(type(error), 1))


@click.group(
    cls=_Commands,
    commands=[run.run, render.render, doctor.doctor, status.status, scale.scale, checkpoint.checkpoint],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="flytekitplugins-elastic")
@kubectl_options
def main() -> None:
    """Runs elastic jobs, reads their checkpoints, and previews, watches and resizes them on Kubernetes."""
