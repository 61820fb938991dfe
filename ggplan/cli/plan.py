"""ggplan plan"""

import argparse

from ggplan.api import plan_workload
from ggplan.backend.plan_json import plan_json
from ggplan.cli.options import add_json, add_planning, rig_of, settings_of
from ggplan.cli.output import print_json, show, warn
from ggplan.cli.plan_view import plan_view
from ggplan.model.sources import open_workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_planning(parser)
    add_json(parser)


def execute(options: argparse.Namespace) -> int:
    settings = settings_of(options)
    workload = open_workload(settings)
    plan = plan_workload(workload, rig_of(options), settings, verify=options.verify, backend=options.backend)
    if options.json:
        print_json(plan_json(plan))
    else:
        show(plan_view(plan))
    for warning in plan.warnings:
        warn(warning)
    return 0 if plan.fits else 1
