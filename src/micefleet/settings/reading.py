"""Settings that settle what an input file leaves ambiguous."""

from micefleet.settings.base import Model


class Reading(Model):
    """How to read the input."""
