"""Which columns follow which, through derive, only_where and bounds."""

from collections.abc import Mapping, Sequence

from micefleet.sampler.plan import Rule


class Dependencies:
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        """`rules` has each column after its sources."""
        self._rules = rules
        self._ruled = [name for name, rule in rules.items() if rule.derive or rule.gate or rule.limits]

    def downstream(self, name: str) -> tuple[str, ...]:
        """The columns that a change to this one rewrites, sources first."""
        changed = [name]
        for other in self._ruled:
            if any(source in changed for source in self._rules[other].sources):
                changed.append(other)
        return tuple(changed[1:])

    def guards(self, name: str) -> tuple[str, ...]:
        """The other columns whose gate or bounds a change to this one could break."""
        changed = {name, *self.downstream(name)}
        return tuple(
            other
            for other in self._ruled
            if other != name
            and (
                ((rule := self._rules[other]).gate and changed.intersection(rule.gate.columns))
                or changed.intersection(rule.limits)
                or (rule.derive and rule.bounded and other in changed)
            )
        )

    def ordered(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """As wanted, but with each gate before the columns that it opens."""
        order: dict[str, None] = {}

        def place(name: str) -> None:
            if name not in order:
                for source in self._rules[name].sources:
                    place(source)
                order[name] = None

        for name in wanted:
            place(name)
        members = set(wanted)
        return tuple(name for name in order if name in members)
