"""The path that every command takes: open the model, find the rig, solve."""

import os
from dataclasses import replace

from ggplan.flags import read_flags, write_flags
from ggplan.hardware.detect import detect_rig
from ggplan.hardware.rig import Rig
from ggplan.model.model import Model, Workload
from ggplan.model.sources import open_model, open_workload
from ggplan.settings import Settings
from ggplan.solver.plan import Plan
from ggplan.solver.planner import make_plan


def plan(
    model: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
    rig: Rig | None = None,
    *,
    advise: bool = True,
    verify: bool = False,
    backend: str | None = None,
) -> Plan:
    """Plan `model` on `rig`, which defaults to this machine. A model that does not fit is a Plan too.

    `advise=False` skips the limits and the remedies, which take most of the time.
    """
    settings = settings or Settings()
    read_flags(write_flags(settings))  # values set in code get the checks that flags get
    if model is not None:
        settings = replace(settings, model=os.fspath(model))
    workload = open_workload(settings)
    return plan_workload(workload, rig or detect_rig(), settings, advise=advise, verify=verify, backend=backend)


def plan_workload(
    workload: Workload,
    rig: Rig,
    settings: Settings,
    *,
    advise: bool = True,
    verify: bool = False,
    backend: str | None = None,
) -> Plan:
    """`plan`, for headers that are already read."""
    return make_plan(workload, rig, settings, advise=advise)


def inspect(model: str | os.PathLike[str]) -> Model:
    """The header of `model`, from all its shards."""
    return open_model(os.fspath(model))
