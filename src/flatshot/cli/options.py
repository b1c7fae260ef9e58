"""Options that commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from flatshot.experiments.config import SETTINGS, Section, Setting, Trait, only

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
Data = Annotated[str, typer.Argument(help="A name from `flatshot datasets`, a folder of class folders, or a table.")]
Command = Callable[..., None]

_Config = Annotated[Path | None, typer.Option(help="A TOML file of these options, or a run's run.json. Options win.")]
_Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, those of your own parts too. It may be repeated."),
]


def with_settings(*kinds: Section | Trait | str, takes_set: bool = False) -> Callable[[Command], Command]:
    """Fill a command's `settings` from the options of these kinds, or from all, `--config` and `--set`."""
    declared = only(SETTINGS, *kinds) if kinds else SETTINGS
    options = ({} if kinds else {"config": _Config}) | ({"assigned": _Set} if takes_set or not kinds else {})
    options |= {name: _option(setting) for name, setting in declared.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None = None, assigned: list[str] | None = None, **arguments: Any) -> None:
            from flatshot.experiments.settings import Text, assignments, gather

            given = {name: arguments.pop(name) for name in declared}
            given = {name: Text(value) if isinstance(value, str) else value for name, value in given.items()}
            command(settings=gather(given | assignments(assigned or ()), config), **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in options.items()]
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return run

    return decorate


def _option(setting: Setting) -> Any:
    """Typer reads plain numbers and flags. Anything else arrives as text, and `gather` reads it."""
    if setting.name == "imports":
        option = typer.Option("--import", metavar="MODULE", help=setting.help, rich_help_panel=setting.section)
        return Annotated[list[str] | None, option]
    kind: Any = next((each for each in (int, float, bool) if setting.annotation in (each, each | None)), str)
    return Annotated[kind | None, typer.Option(help=setting.help, rich_help_panel=setting.section)]
