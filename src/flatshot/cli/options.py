"""Options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from flatshot.core.errors import FlatshotError
from flatshot.experiments.settings import Settings

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of these options, or a run's run.json. Options win.")]
Data = Annotated[str, typer.Argument(help="A name from `flatshot datasets`, a folder of class folders, or a table.")]
Command = Callable[..., None]


def with_settings(*names: str) -> Callable[[Command], Command]:
    """Fill a command's `settings` argument from an option for each named setting, or for all and `--config`."""
    fields = [field for field in dataclasses.fields(Settings) if not names or field.name in names]
    options: dict[str, Any] = {} if names else {"config": Config}
    for field in fields:
        option = typer.Option(help=field.metadata["help"], rich_help_panel=field.metadata["group"])
        kind = str | None if field.name == "delta" else field.type  # It may be "auto".
        options[field.name] = Annotated[kind, option]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: Path | None = None, **arguments: Any) -> None:
            settings = Settings(**{field.name: arguments.pop(field.name) for field in fields})
            if isinstance(settings.delta, str):
                settings |= Settings.parse("delta", settings.delta)
            if config:
                settings = _over(config, settings)
            command(settings=settings, **arguments)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "settings"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in options.items()]
        vars(run)["__signature__"] = inspect.Signature([*own, *added])
        run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return run

    return decorate


def _over(config: Path, options: Settings) -> Settings:
    filed = Settings.read(config)
    if config.name == "run.json" and options.method not in (None, filed.method):
        raise FlatshotError(f"{config} holds every rate that {filed.method} used, which need not suit {options.method}")
    return filed | options
