"""`flyte-elastic checkpoint list` and `export`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from . import display
from .options import output_option


@click.group()
def checkpoint() -> None:
    """Reads stored checkpoints.

    SOURCE is a checkpoint_path, a URI from a task's log or report, or what checkpoint.persist gave.
    """


@checkpoint.command("list")
@click.argument("source")
@output_option("text", "json", "yaml")
def list_steps(source: str, output: str) -> None:
    """Lists the steps in SOURCE, from the oldest."""
    with _errors():
        from ..checkpoint.export import describe

        steps = describe(source)
    if output != "text":
        return click.echo(display.document(steps, output))
    rows = [
        (
            *(each["step"], each["world_size"], f"{each['bytes'] / 2**20:,.1f} MiB", each["nans"] or "-"),
            *(", ".join(name or "yes" for name in each["persisted"]) or "-", each["uri"]),
        )
        for each in steps
    ]
    click.echo(display.table([("STEP", "RANKS", "SIZE", "NANS", "PERSISTED", "URI"), *rows]))


@checkpoint.command()
@click.argument("source")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--step", type=click.IntRange(min=0), help="The default is the newest.")
@click.option("--key", help="Only this entry of the state, such as model.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def export(source: str, file: Path, step: int | None, key: str | None, force: bool) -> None:
    """Writes a step, with its shards joined, as one file.

    A FILE that ends in .safetensors gets the tensors alone. Any other is for torch.load.
    """
    if file.exists() and not force:
        raise click.ClickException(f"{file} exists: pass --force to replace it.")
    with _errors():
        from ..checkpoint.export import export

        export(source, file, step, key)
    click.echo(f"Wrote {file}.")


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    from ..checkpoint.format.messages import CheckpointError

    try:
        yield
    except (CheckpointError, OSError, ValueError) as error:
        raise click.ClickException(display.one_line(error)) from None
