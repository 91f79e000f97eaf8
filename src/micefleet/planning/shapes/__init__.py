"""Curves, interactions and scales that the rows show."""

from collections.abc import Callable

from micefleet.planning.rows import Sample
from micefleet.sampler.plan import Plan
from micefleet.settings import Settings


def add_shapes(plan: Plan, settings: Settings, sample: Callable[[], Sample]) -> Plan:
    return plan
