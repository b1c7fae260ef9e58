"""The command line. Nothing here imports PyTorch until a command runs, so that `--help` answers at once."""

import io
import sys

import typer

import flatshot
from flatshot.cli import comparing, examining, listing, predicting, reproducing, training
from flatshot.cli.allocator import keep_freed_memory
from flatshot.cli.output import printable, warnings_as_lines
from flatshot.core.errors import FlatshotError

app = typer.Typer(
    help="Few-shot meta-learning: DGS-MAML, cooperative meta-learning and their baselines.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    training.train,
    training.evaluate,
    predicting.predict,
    predicting.export,
    comparing.compare,
    comparing.tune,
    comparing.report,
    reproducing.reproduce,
    listing.methods,
    listing.datasets,
    examining.doctor,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _no_command(context: typer.Context, version: bool = typer.Option(False, "--version", help="Print it.")) -> None:
    if version or context.invoked_subcommand is None:
        typer.echo(f"flatshot {flatshot.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    """Bad input ends in one line on stderr and status 2."""
    if arguments is None:  # The process is the command's own, and not that of a program which calls this.
        keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.
    try:
        with warnings_as_lines():
            return app(arguments, prog_name="flatshot", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except (FlatshotError, OSError) as error:
        message = str(error)
    print("error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    return 2
