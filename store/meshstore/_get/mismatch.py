"""Says how a destination's names differ from the stored ones, and which mapping would mend that.

A mapping is advised only if it is the one plain explanation: parts of the names that one side adds,
a different prefix, or a well-known old name. It is tried on every name first, and must give each
its own stored tensor of the right shape. Advice to map `weight` to the wrong one of two tensors of
its shape would load wrong weights with no error, so where there is a choice, there is no advice.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from meshstore_core.errors import MismatchError, MismatchWarning
from meshstore_core.regions import Shape
from meshstore_core.schema import label, unwrapped_name

SAMPLES = 24  # missing names from which rules are guessed
MAX_RULES = 4
_OLD_NAMES = {("weight", "gamma"), ("bias", "beta"), ("gamma", "weight"), ("beta", "bias")}

_Report = TypeVar("_Report", MismatchError, MismatchWarning)


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"{list(names[:most])}{more}"


class _Rule(NamedTuple):
    """Turns a part of the destination's names into that of the stored ones."""

    old: str
    new: str
    is_prefix: bool

    def apply(self, name: str) -> str:
        if self.is_prefix and self.old and self.new:
            return name.replace(self.old, self.new, 1)
        if self.is_prefix:
            return self.new + name.removeprefix(self.old)
        return name.replace(self.old, self.new)

    def code(self, name: str) -> str:
        if not self.is_prefix:
            return f"{name}.replace({self.old!r}, {self.new!r})"
        if self.old and self.new:
            return f"{name}.replace({self.old!r}, {self.new!r}, 1)"
        return f"{name}.removeprefix({self.old!r})" if self.old else f"{self.new!r} + {name}"

    def __str__(self) -> str:
        if not self.is_prefix:
            return f"the stored names have {self.new!r} for {self.old!r}"
        if self.old and self.new:
            return f"the stored names start with {self.new!r} and not {self.old!r}"
        whose = "the stored" if self.new else "the destination's"
        return f"{whose} names start with {self.new or self.old!r}"


class Mismatch:
    """`missing` are the stored names that the destination wants and does not find."""

    def __init__(
        self, key: str, missing: list[str], unexpected: list[str], has_matches: bool
    ) -> None:
        self._key, self._missing, self._unexpected = key, missing, unexpected
        self._has_matches = has_matches
        self._advice = ""

    def explain(
        self, wanted: dict[str, Shape], offered: dict[str, Shape], ties: Iterable[Sequence[str]]
    ) -> None:
        """Look for a mapping, given both sides' tensors and the destination's tied names."""
        offered = {unwrapped_name(name): shape for name, shape in offered.items()}
        rules, rivals = _find_rules(wanted, offered)
        if rivals:
            choices = " or ".join(f"mapping={_code([rule])}" for rule in rivals[:3])
            self._advice = f"Several sets of stored names fit. Choose the right one: {choices}."
        elif rules:
            found = _matches(rules, wanted, offered)
            filled = {*found, *(n for tie in ties if not found.keys().isdisjoint(tie) for n in tie)}
            missing = [name for name in self._missing if name not in filled]
            unexpected = sorted(offered.keys() - found.values())
            self._advice = (
                f"Most likely {', and '.join(map(str, rules))}. Pass mapping={_code(rules)}"
                f"{_then(missing, unexpected)}"
            )

    def error(self) -> MismatchError:
        advice = self._advice or _plain_advice(bool(self._missing), bool(self._unexpected))
        return self._report(MismatchError, "does not match the destination", advice)

    def warning(self) -> MismatchWarning:
        what = "was read only in part" if self._has_matches else "was not read, as no name matches"
        advice = self._advice or "If those are the same tensors, pass mapping= to rename them."
        return self._report(MismatchWarning, what, advice)

    def _report(self, kind: type[_Report], what: str, advice: str) -> _Report:
        report = kind(
            f"{label(self._key)} {what}. Missing from the store: {listed(self._missing)}. "
            f"Unexpected, with no destination: {listed(self._unexpected)}.\n{advice}"
        )
        report.missing, report.unexpected = self._missing, self._unexpected
        return report


def _plain_advice(has_missing: bool, has_unexpected: bool) -> str:
    if not has_missing:
        return 'If you need only the destination\'s entries, pass strict="destination".'
    if has_unexpected:
        return "If those are the same tensors, pass mapping= to rename them."
    return "Only if the missing ones should keep the values that they have now, pass strict=False."


def _then(missing: list[str], unexpected: list[str]) -> str:
    """What is still left over with the advised mapping."""
    if missing:
        return (
            f"\nThat still leaves {listed(missing, 8)} unfilled. Only if they should keep the "
            "values that they have now, also pass strict=False."
        )
    if unexpected:
        return (
            f"\nThat leaves {listed(unexpected, 8)} unread. If you do not need them, also pass "
            'strict="destination".'
        )
    return ""


def _code(rules: list[_Rule]) -> str:
    code = "name"
    for rule in sorted(rules, key=lambda rule: rule.is_prefix):
        code = rule.code(code)
    return f"lambda name: {code}"


def _renamed(rules: list[_Rule], name: str) -> str:
    for rule in sorted(rules, key=lambda rule: rule.is_prefix):
        name = rule.apply(name)
    return unwrapped_name(name)


def _matches(
    rules: list[_Rule], wanted: dict[str, Shape], offered: dict[str, Shape]
) -> dict[str, str]:
    """The stored name that each name finds. Nothing, if two find the same or a shape differs."""
    found = {name: new for name in wanted if (new := _renamed(rules, name)) in offered}
    is_sound = len(set(found.values())) == len(found)
    return found if is_sound and all(wanted[n] == offered[new] for n, new in found.items()) else {}


def _find_rules(
    wanted: dict[str, Shape], offered: dict[str, Shape]
) -> tuple[list[_Rule], list[_Rule]]:
    """Rules that each mend more names and break none. Or else rules that are equally good."""
    rules: list[_Rule] = []
    found = _matches(rules, wanted, offered)
    while len(rules) < MAX_RULES:
        left = [name for name in wanted if name not in found]
        taken = set(found.values())
        free = {name: shape for name, shape in offered.items() if name not in taken}
        guesses = {
            rule: None
            for name in left[:: len(left) // SAMPLES + 1]
            for rule in _guesses(_renamed(rules, name), wanted[name], free)
            if not (rule.is_prefix and any(each.is_prefix for each in rules))
        }
        tried = {
            rule: _matches([*rules, rule], wanted, offered) for rule in list(guesses)[:SAMPLES]
        }
        better = {
            rule: now
            for rule, now in tried.items()
            if len(now) > len(found) and found.items() <= now.items()
        }
        if not better:
            break
        best = max(better, key=lambda rule: len(better[rule]))
        rivals = {
            tuple(now.values()): rule
            for rule, now in better.items()
            if now.keys() == better[best].keys()
        }
        if len(rivals) > 1:
            return [], [] if rules else list(rivals.values())
        rules.append(best)
        found = better[best]
    return rules, []


def _guesses(name: str, shape: Shape, free: dict[str, Shape]) -> Iterator[_Rule]:
    """Rules that would turn a name into a stored one of its shape."""
    ours = name.split(".")
    for other in free:
        if free[other] != shape:
            continue
        theirs, front, back = other.split("."), 0, 0
        shortest = min(len(ours), len(theirs))
        while back < shortest and ours[-1 - back] == theirs[-1 - back]:
            back += 1
        while front < shortest - back and ours[front] == theirs[front]:
            front += 1
        old, new = ours[front : len(ours) - back], theirs[front : len(theirs) - back]
        if any(part.isdecimal() for part in old + new):
            continue  # another layer
        if not front and back and (not old or not new or back > 1):
            yield _Rule(".".join([*old, ""]), ".".join([*new, ""]), True)
        elif front and (not old or not new or (not back and (*old, *new) in _OLD_NAMES)):
            # With a part of context, so that it leaves other names alone.
            before = [""] if ours[front - 1].isdecimal() else ours[front - 1 : front]
            after = ours[len(ours) - back :][:1]
            yield _Rule(".".join(before + old + after), ".".join(before + new + after), False)
