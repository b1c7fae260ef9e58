"""`doctor`."""

import typer

from flatshot.cli.options import Json, with_settings
from flatshot.cli.output import Terminal, print_json, print_rows
from flatshot.experiments.config import Settings


@with_settings("device", "precision")
def doctor(settings: Settings, as_json: Json = False) -> None:
    """Check this machine's device against the CPU, time it, and print what a bug report needs."""
    from flatshot.experiments.doctor import examine

    report = examine(settings, Terminal())
    if as_json:
        print_json(report)
    else:
        machine = [{"machine": name, "": value} for name, value in report["machine"].items()]
        for rows in filter(None, (machine, report["kernels"], report["checks"])):
            print_rows(rows, as_json=False)
            print()
    raise typer.Exit(0 if all(check["passed"] for check in report["checks"]) else 1)
