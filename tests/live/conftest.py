"""Fixtures for the tests that run llama.cpp on simulated GPUs. `scripts/test-live` builds what they need."""

import os
from pathlib import Path

import pytest

from tests.live.machine import Machine, simulator_home, smollm2_file, zoo_file


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.live)


@pytest.fixture(scope="session", autouse=True)
def simulator():
    """The folder that the simulator is built in."""
    if not (simulator_home() / "env").exists():
        pytest.exit(f"There is no simulator in {simulator_home()}. Run scripts/test-live.", returncode=1)
    return simulator_home()


@pytest.fixture(scope="session")
def zoo():
    """zoo("llama-3.3-70b-Q4_K_M") is that model's file, or its first shard."""
    return zoo_file


@pytest.fixture(scope="session")
def smollm2():
    """A real model, which gives real text on the CPU."""
    return smollm2_file()


@pytest.fixture
def machine(tmp_path_factory, own_environment):
    """machine("3090,4090:900") has those cards in PCI order, the second with 900 MiB taken. machine() has none."""
    machines = []

    def make(cards=""):
        machines.append(Machine(cards, tmp_path_factory.mktemp("machine"), os.environ))
        return machines[-1]

    yield make
    for made in machines:
        made.close()
