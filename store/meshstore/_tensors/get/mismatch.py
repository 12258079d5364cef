"""Reports the names in which a destination and a stored value differ, and suggests a mapping."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from meshstore._tensors.values.naming import listed
from meshstore_core.errors import MismatchError, MismatchWarning
from meshstore_core.regions import Shape
from meshstore_core.schema import label, unwrapped_name

SAMPLES = 24  # missing names from which rules are guessed
MAX_RULES = 4  # in one suggested mapping
_OLD_NAMES = {("weight", "gamma"), ("bias", "beta"), ("gamma", "weight"), ("beta", "bias")}

_Report = TypeVar("_Report", MismatchError, MismatchWarning)


class _Rule(NamedTuple):
    """One replacement that turns the destination's names into the stored ones."""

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
        """Return Python source that applies this rule to the expression `name`."""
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
    """Builds the error or warning for names that do not match, and suggests a mapping.

    `missing` are the stored names that the destination wants and does not find. `unexpected` are
    the stored names that it has no place for.

    A mapping is suggested only if there is a simple explanation: components that one side adds to
    its names, a different prefix, or a well-known old name such as `gamma`. The mapping is first
    tried on the names, and must give each one that it finds a stored tensor of its own, with the
    right shape. A wrong suggestion would load wrong weights without any error. So if several
    mappings fit equally well, none is recommended, and at most the choices are listed.
    """

    def __init__(
        self, key: str, missing: list[str], unexpected: list[str], has_matches: bool
    ) -> None:
        self._key, self._missing, self._unexpected = key, missing, unexpected
        self._has_matches = has_matches
        self._advice = ""

    def explain(
        self, wanted: dict[str, Shape], offered: dict[str, Shape], ties: Iterable[Sequence[str]]
    ) -> None:
        """Look for a mapping, given the shapes on both sides and the destination's tied names."""
        offered = {unwrapped_name(name): shape for name, shape in offered.items()}
        rules, rivals = _find_rules(wanted, offered)
        if rivals:
            choices = " or ".join(f"mapping={_code([rule])}" for rule in rivals[:3])
            self._advice = f"Several sets of stored names fit. Choose the right one: {choices}."
        elif rules:
            matches = _matches(rules, wanted, offered)
            filled = set(matches)
            for tie in ties:
                if not matches.keys().isdisjoint(tie):
                    filled.update(tie)
            missing = [name for name in self._missing if name not in filled]
            unexpected = sorted(offered.keys() - matches.values())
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
    """Describe what would still be unmatched with the suggested mapping."""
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
    """Return the stored name that each name finds, or {} if two collide or a shape differs."""
    renamed = {}
    for name, shape in wanted.items():
        stored_name = _renamed(rules, name)
        if stored_name in offered:
            if offered[stored_name] != shape:
                return {}
            renamed[name] = stored_name
    if len(set(renamed.values())) < len(renamed):
        return {}
    return renamed


def _find_rules(
    wanted: dict[str, Shape], offered: dict[str, Shape]
) -> tuple[list[_Rule], list[_Rule]]:
    """Search greedily for rules that each match more names and lose none.

    Returns the rules and an empty list. If the first rule has equally good rivals that lead to
    other tensors, it returns no rules and those rivals. Rivals at a later step give two empty
    lists.
    """
    rules: list[_Rule] = []
    matched = _matches(rules, wanted, offered)
    while len(rules) < MAX_RULES:
        left = [name for name in wanted if name not in matched]
        taken = set(matched.values())
        free = {name: shape for name, shape in offered.items() if name not in taken}
        has_prefix = any(rule.is_prefix for rule in rules)
        guesses: dict[_Rule, None] = {}
        for name in left[:: len(left) // SAMPLES + 1]:
            for rule in _guesses(_renamed(rules, name), wanted[name], free):
                if not (rule.is_prefix and has_prefix):
                    guesses[rule] = None
        better = {}
        for rule in list(guesses)[:SAMPLES]:
            matches = _matches([*rules, rule], wanted, offered)
            if matches.items() > matched.items():
                better[rule] = matches
        if not better:
            break
        best = max(better, key=lambda rule: len(better[rule]))
        rivals = {}
        for rule, matches in better.items():
            if matches.keys() == better[best].keys():
                rivals[tuple(matches.values())] = rule
        if len(rivals) > 1:
            return [], [] if rules else list(rivals.values())
        rules.append(best)
        matched = better[best]
    return rules, []


def _guesses(name: str, shape: Shape, free: dict[str, Shape]) -> Iterator[_Rule]:
    """Yield rules that would turn a name into an unmatched stored name of the same shape."""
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
            continue  # a different number means another layer, not another spelling
        if not front and back and (not old or not new or back > 1):
            yield _Rule(".".join([*old, ""]), ".".join([*new, ""]), True)
        elif front and (not old or not new or (not back and (*old, *new) in _OLD_NAMES)):
            # Include a neighbouring component, so that the rule leaves other names alone.
            before = [""] if ours[front - 1].isdecimal() else ours[front - 1 : front]
            after = ours[len(ours) - back :][:1]
            yield _Rule(".".join(before + old + after), ".".join(before + new + after), False)
