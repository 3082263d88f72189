"""`flyte-elastic status`."""

from __future__ import annotations

from dataclasses import asdict

import click

from . import display
from .options import connect, given, kubectl_options, output_option


@click.command()
@click.argument("execution", required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")
@output_option("text", "json", "yaml")
@kubectl_options
def status(execution: str | None, all_namespaces: bool, output: str) -> None:
    """Shows jobs with their range, their pods and their restarts.

    EXECUTION is the name of a Flyte execution, or of one job.
    """
    from ..cluster import jobs

    api = connect()
    namespace = None if all_namespaces else given("namespace", api.default_namespace)
    found = jobs.status(api, namespace, execution)
    if output != "text":
        click.echo(display.document({"jobs": list(map(asdict, found))}, output))
    elif found:
        click.echo(display.jobs(found, with_namespace=all_namespaces))
    else:
        click.echo(f"No PyTorchJobs in namespace {namespace}: try -A." if namespace else "No PyTorchJobs.", err=True)
