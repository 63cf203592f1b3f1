"""`binder plan`: what the configuration declares, and what becomes of a message that fails."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from binder.cli import Exit, options
from binder.cli.plan_table import table
from binder.config import Settings
from binder.topology import plan
from binder.topology.definitions import definitions


def _json(settings: Settings) -> str:
    return json.dumps(definitions(plan(settings)), indent=2)


FORMATS: dict[str, Callable[[Settings], str]] = {"table": table, "json": _json}


def configure(parser: ArgumentParser) -> None:
    options.add_config(parser)
    options.add_format(parser, *FORMATS)


def run(args: Namespace) -> Exit:
    settings = options.settings_from(args)
    for warning in _warnings(settings):
        print("binder:", warning, file=sys.stderr)
    print(FORMATS[args.format](settings))
    return Exit.OK


def _warnings(settings: Settings) -> list[str]:
    """The keys that are ignored, and those that Spring obeys but that would stop binder from running the binding."""
    refusals = [
        problem.message
        for binding in settings.bindings.values()
        for problem in binding.problems
        if problem.role == binding.role and not problem.spoils_topology
    ]
    return list(dict.fromkeys([*settings.notices, *refusals]))
