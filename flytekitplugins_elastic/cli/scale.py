"""`flyte-elastic scale`."""

from __future__ import annotations

import click

from . import display
from .options import connect, given, kubectl_options, output_option


@click.command()
@click.argument("execution")
@click.option("--nodes", type=int, required=True, help="The new number of pods, within the task's min:max.")
@output_option("text", "json", "yaml")
@kubectl_options
def scale(execution: str, nodes: int, output: str) -> None:
    """Resizes a running job.

    EXECUTION is the name of a Flyte execution, or of one job. The highest-numbered pods go first.
    """
    from ..cluster import jobs

    api = connect()
    job = jobs.scale(api, given("namespace", api.default_namespace), execution, nodes)
    if output != "text":
        change = {"namespace": job.namespace, "name": job.name, "previous_nodes": job.nodes, "nodes": nodes}
        click.echo(display.document(change, output))
    elif nodes == job.nodes:
        click.echo(f"{job.name} is already set to {nodes}.")
    else:
        click.echo(f"{job.name} scaled from {job.nodes} to {nodes} nodes.")
