"""`methods` and `datasets`."""

from flatshot.cli.options import Json, with_settings
from flatshot.cli.output import print_rows
from flatshot.experiments.config import Settings


@with_settings("imports")
def methods(settings: Settings, as_json: Json = False) -> None:
    """List the methods and their papers, with those that your modules register."""
    from flatshot.methods import METHODS

    rows = [{"name": name, "summary": each.summary, "paper": each.paper} for name, each in METHODS.items()]
    print_rows(rows, as_json=as_json)


def datasets(as_json: Json = False) -> None:
    """List the benchmarks with their papers, sizes and terms."""
    from flatshot.datasets import BENCHMARKS

    rows = [
        {"name": name, "size": each.size, "paper": each.paper, "terms": each.terms} for name, each in BENCHMARKS.items()
    ]
    print_rows(rows, as_json=as_json)
