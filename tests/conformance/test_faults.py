"""A sample of the planted faults. `python tests/plant_faults.py` tries them all."""

import pytest
from faults import FAULTS
from plant_faults import blame, catch

from xpgrad_conformance import runner

SAMPLE = FAULTS[::5]


def named(fault):
    return fault.name


@pytest.mark.parametrize("fault", FAULTS, ids=named)
def test_it_can_still_be_planted(fault, monkeypatch):
    fault.plant(monkeypatch)
    assert [other.name for other in FAULTS].count(fault.name) == 1


@pytest.mark.parametrize("fault", SAMPLE, ids=named)
def test_the_suite_catches_it(fault):
    assert catch(fault, runner.select(fault.near))


@pytest.mark.parametrize("fault", [fault for fault in SAMPLE if fault.model], ids=named)
def test_check_names_the_operation(fault):
    assert blame(fault) == fault.op
