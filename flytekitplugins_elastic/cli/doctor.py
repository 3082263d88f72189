"""`flyte-elastic doctor`."""

from __future__ import annotations

from dataclasses import asdict

import click

from . import display
from .options import DEFAULT_TIMEOUT, connect, given, kubectl_options, namespace_name, output_option


@click.command()
@click.option("--flyte-namespace", metavar="NAME", type=namespace_name, help="Where Flyte is. [default: search]")
@click.option("--etcd", metavar="HOST:PORT[,...]", help="Also check this etcd, from this machine.")
@output_option("text", "json", "yaml")
@kubectl_options
def doctor(flyte_namespace: str | None, etcd: str | None, output: str) -> None:
    """Checks that the cluster can run multi-node tasks.

    It changes nothing. A check that you may not make is "unknown", which is not a failure.
    """
    from ..config import Endpoint

    try:
        members = [] if etcd is None else Endpoint.parse_all(etcd, default_port=2379, option="--etcd")
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    from ..cluster.doctor import Finding, examine_cluster, examine_etcd

    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        if output == "text":
            click.echo(display.finding(finding))

    for finding in examine_cluster(connect, given("namespace"), flyte_namespace):
        report(finding)
    if members:
        report(examine_etcd(members, given("request_timeout", DEFAULT_TIMEOUT)))
    if output != "text":
        click.echo(display.document({"checks": list(map(asdict, findings))}, output))
    if any(finding.result == "failed" for finding in findings):
        click.get_current_context().exit(1)
