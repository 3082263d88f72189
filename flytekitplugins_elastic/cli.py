"""`flyte-elastic`. Each command imports what it needs, so that `--help` answers at once."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .cluster import display
from .cluster.errors import ClusterError, ForbiddenError, NotFoundError, UnreachableError

if TYPE_CHECKING:
    from .cluster.api import Api

Command = TypeVar("Command", bound=Callable[..., Any])

DEFAULT_TIMEOUT = 10.0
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


def _namespace_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not a namespace's name: use at most 63 of a-z, 0-9 and '-'.")
    return text


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?s?", text) or not float(text.removesuffix("s")):
        raise ValueError(f"{text!r} is not a time: use a positive number of seconds, such as 30s.")
    return float(text.removesuffix("s"))


def _kubectl_options(command: Command) -> Command:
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
        (("-n", "--namespace"), "NAME", _namespace_name, "Where tasks run. Flyte names it PROJECT-DOMAIN."),
    ]
    for names, metavar, kind, text in options:
        add = click.option(*names, metavar=metavar, type=kind, help=text, callback=remember, expose_value=False)
        command = add(command)
    return command


def _output_option(*forms: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", type=click.Choice(forms), default=forms[0], show_default=True)


def _given(option: str, default: Any = None) -> Any:
    return click.get_current_context().meta.get(option, default)


def _connect() -> Api:
    from .cluster.api import Api

    return Api(_given("kubeconfig"), _given("context"), _given("request_timeout", DEFAULT_TIMEOUT))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="flytekitplugins-elastic")
@_kubectl_options
def main() -> None:
    """Previews, watches and resizes the Kubernetes jobs of Elastic tasks."""


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("task")
@click.option("-i", "--image", "images", metavar="[NAME=]IMAGE", multiple=True, help="As for `pyflyte run`.")
@click.option("-p", "--project", default="flytesnacks", show_default=True)
@click.option("-d", "--domain", default="development", show_default=True)
@click.option("--name", default="preview", show_default=True, help="The job's name. On a cluster, Flyte picks it.")
@click.option("--code-in-image", is_flag=True, help="As after `pyflyte register --copy none`.")
@click.option("--validate", is_flag=True, help="Also send it to the cluster, as a strict dry run.")
@_output_option("yaml", "json")
@_kubectl_options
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
    from .cluster import manifest
    from .flyte import serialize

    template = serialize.serialize(serialize.load_task(file, task), project, domain, images, fast=not code_in_image)
    job = manifest.pytorch_job(template, name, _given("namespace", f"{project}-{domain}"))
    if problems := manifest.problems(job):
        raise ClusterError(f"The operator would refuse this job: {'; '.join(problems)}.")
    if serialize.is_stock_image(manifest.primary_container(job)["image"]):
        click.echo("Warning: flytekit's default image lacks torch and this plugin: pass --image.", err=True)
    if validate:
        from .cluster import jobs

        api = _connect()
        jobs.validate(api, job)
        click.echo(f"{api.host} accepts this job (strict dry run).", err=True)
    click.echo(display.document(job, output))


@main.command()
@click.option("--flyte-namespace", metavar="NAME", type=_namespace_name, help="Where Flyte is. [default: search]")
@click.option("--etcd", metavar="HOST:PORT[,...]", help="Also check this etcd, from this machine.")
@_output_option("text", "json", "yaml")
@_kubectl_options
def doctor(flyte_namespace: str | None, etcd: str | None, output: str) -> None:
    """Checks that the cluster can run multi-node tasks.

    It changes nothing. A check that you may not make is "unknown", which is not a failure.
    """
    from dataclasses import asdict

    from .config import Endpoint

    try:
        members = [] if etcd is None else Endpoint.parse_all(etcd, default_port=2379, option="--etcd")
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    from .cluster.doctor import Finding, examine_cluster, examine_etcd

    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if output == "text":
            click.echo(display.finding(finding))

    for finding in examine_cluster(_connect, _given("namespace"), flyte_namespace):
        report(finding)
    if members:
        report(examine_etcd(members, _given("request_timeout", DEFAULT_TIMEOUT)))
    if output != "text":
        click.echo(display.document({"checks": list(map(asdict, findings))}, output))
    if any(finding.result == "failed" for finding in findings):
        click.get_current_context().exit(1)


@main.command()
@click.argument("execution", required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")
@_output_option("text", "json", "yaml")
@_kubectl_options
def status(execution: str | None, all_namespaces: bool, output: str) -> None:
    """Shows jobs with their range, their pods and their restarts.

    EXECUTION is the name of a Flyte execution, or of one job.
    """
    from dataclasses import asdict

    from .cluster import jobs

    api = _connect()
    namespace = None if all_namespaces else _given("namespace", api.default_namespace)
    found = jobs.status(api, namespace, execution)
    if output != "text":
        click.echo(display.document({"jobs": list(map(asdict, found))}, output))
    elif found:
        click.echo(display.jobs(found, with_namespace=all_namespaces))
    else:
        click.echo(f"No PyTorchJobs in namespace {namespace}: try -A." if namespace else "No PyTorchJobs.", err=True)


@main.command()
@click.argument("execution")
@click.option("--nodes", type=int, required=True, help="The new number of pods, within the task's min:max.")
@_output_option("text", "json", "yaml")
@_kubectl_options
def scale(execution: str, nodes: int, output: str) -> None:
    """Resizes a running job.

    EXECUTION is the name of a Flyte execution, or of one job. The highest-numbered pods go first.
    """
    from .cluster import jobs

    api = _connect()
    job = jobs.scale(api, _given("namespace", api.default_namespace), execution, nodes)
    if output != "text":
        change = {"namespace": job.namespace, "name": job.name, "previous_nodes": job.nodes, "nodes": nodes}
        click.echo(display.document(change, output))
    elif nodes == job.nodes:
        click.echo(f"{job.name} is already set to {nodes}.")
    else:
        click.echo(f"{job.name} scaled from {job.nodes} to {nodes} nodes.")
