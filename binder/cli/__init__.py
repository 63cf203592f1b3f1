"""The `binder` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import importlib
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from enum import IntEnum

from binder.errors import BinderError, BrokerUnavailableError, ConfigurationError, TopologyConflictError
from binder.text import printable

COMMANDS = {
    "run": "run the handlers in some modules",
    "plan": "show what the configuration declares",
    "declare": "declare it on the broker",
    "send": "send a message",
    "check": "check that services agree with each other, or with the broker",
    "dlq": "list, show, replay or purge dead letters",
    "migrate": "change a queue that holds messages to match the configuration",
    "policy": "print the broker policies that the configuration calls for",
    "schema": "print a JSON Schema of the configuration, for editors",
}


class Exit(IntEnum):
    OK = 0
    FOUND = 1
    CONFIGURATION = 2
    BROKER_UNAVAILABLE = 3
    TOPOLOGY_CONFLICT = 4
    FAILED = 5
    INTERRUPTED = 130


def build_parser(argv: Sequence[str]) -> ArgumentParser:
    parser = ArgumentParser(prog="binder", description="Bindings for RabbitMQ.", suggest_on_error=True)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if name in argv[:1]:  # Only the chosen command pays for its imports.
            module = importlib.import_module(f"binder.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser(argv).parse_args(argv)
    try:
        return int(args.run(args))
    except BinderError as error:
        return report(error)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:  # `binder ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.OK


def report(error: BinderError) -> Exit:
    print("binder:", printable(str(error), keep="\n"), file=sys.stderr)
    match error:
        case ConfigurationError():
            return Exit.CONFIGURATION
        case BrokerUnavailableError():
            return Exit.BROKER_UNAVAILABLE
        case TopologyConflictError():
            return Exit.TOPOLOGY_CONFLICT
    return Exit.FAILED
