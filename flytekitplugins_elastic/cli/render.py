"""`flyte-elastic render`."""

from __future__ import annotations

from pathlib import Path

import click

from ..cluster.errors import ClusterError
from . import display
from .options import connect, given, kubectl_options, output_option


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("task")
@click.option("-i", "--image", "images", metavar="[NAME=]IMAGE", multiple=True, help="As for `pyflyte run`.")
@click.option("-p", "--project", default="flytesnacks", show_default=True)
@click.option("-d", "--domain", default="development", show_default=True)
@click.option("--name", default="preview", show_default=True, help="The job's name. On a cluster, Flyte picks it.")
@click.option("--code-in-image", is_flag=True, help="As after `pyflyte register --copy none`.")
@click.option("--validate", is_flag=True, help="Also send it to the cluster, as a strict dry run.")
@output_option("yaml", "json")
@kubectl_options
def render(
    file: Path,
    task: str,
    images: tuple[str, ...],
    project: str,
    domain: str,
    name: str,
    code_in_image: bool,
    validate: bool,
    output: str,
) -> None:
    """Prints the PyTorchJob that Flyte would make for TASK in FILE.

    It imports FILE, builds no image, and needs a cluster only for --validate.
    """
    from ..cluster import manifest
    from ..flyte1 import serialize

    template = serialize.serialize(serialize.load_task(file, task), project, domain, images, fast=not code_in_image)
    job = manifest.pytorch_job(template, name, given("namespace", f"{project}-{domain}"))
    if problems := manifest.problems(job):
        raise ClusterError(f"The operator would refuse this job: {'; '.join(problems)}.")
    if serialize.is_stock_image(manifest.primary_container(job)["image"]):
        click.echo("Warning: flytekit's default image lacks torch and this plugin: pass --image.", err=True)
    if validate:
        from ..cluster import jobs

        api = connect()
        jobs.validate(api, job)
        click.echo(f"{api.host} accepts this job (strict dry run).", err=True)
    click.echo(display.document(job, output))
