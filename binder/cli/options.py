"""Arguments and output that several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from binder.config import ConnectionSettings, Settings, load, load_text

if TYPE_CHECKING:
    from rich.console import Console

DEFAULT_CONFIG = "bindings.yaml"


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help=f"a configuration file; later ones lie over earlier ones (default: {DEFAULT_CONFIG})",
    )
    parser.add_argument("--profile", action="append", default=[], metavar="NAME", help="activate a profile")


def add_broker(parser: ArgumentParser) -> None:
    parser.add_argument("--broker", metavar="URL", help="amqp://, amqps:// or memory://; beats the configuration")


def add_format(parser: ArgumentParser, *choices: str) -> None:
    parser.add_argument("--format", choices=choices, default=choices[0], help=f"default: {choices[0]}")


def settings_from(args: Namespace) -> Settings:
    return load(*(args.config or [DEFAULT_CONFIG]), profiles=args.profile, broker=getattr(args, "broker", None))


def connection_from(args: Namespace) -> ConnectionSettings:
    """The broker, for a command that needs no bindings and so works without a configuration file."""
    if args.config or Path(DEFAULT_CONFIG).exists():
        return settings_from(args).connection
    return load_text("bindings: {}", broker=args.broker).connection


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
