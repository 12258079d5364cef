"""Finds the stored entry that a name means, and applies a get's `mapping=`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from meshstore_core.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    MismatchWarning,
    NotFoundError,
)
from meshstore_core.planner.mapping import Recipe
from meshstore_core.regions import Shape
from meshstore_core.schema import Path, entry_name, label, unwrapped_name

from .snapshot import HeldVersion

EntryName = str | int | Sequence[str | int]
NameMapping = Mapping[Any, Recipe] | Callable[[str], Recipe | None]


def find_entry(options: Sequence[tuple[HeldVersion, Any]], asked: str) -> tuple[HeldVersion, Path]:
    """The one entry that a name means, among some versions."""
    matches = [(held, path) for held, name in options for path in paths_named(held, name)]
    if len(matches) > 1:
        meanings = " or ".join(f"{path} of key {held.manifest.key!r}" for held, path in matches)
        raise InvalidValueError(
            f"{label(asked)}: the name is ambiguous, as it could mean entry {meanings}. "
            "Name the entry by that tuple."
        )
    if not matches:
        held, name = options[-1]
        beside = "" if held.manifest.key == asked else f"{label(asked)} is not in the store, and "
        raise NotFoundError(
            f"{beside}{label(held.manifest.key)} has no entry {name!r}; ts.stat lists its entries."
        )
    return matches[0]


def paths_named(held: HeldVersion, name: object) -> list[Path]:
    """By a path or a dotted name; failing that, by the name without what torch's wrappers add."""
    contents = held.contents
    if isinstance(name, str):
        return contents.by_name.get(name) or contents.by_unwrapped_name.get(
            unwrapped_name(name), []
        )
    path = (name,) if isinstance(name, int) else name
    if not isinstance(path, list | tuple) or not all(isinstance(each, str | int) for each in path):
        raise InvalidTypeError(
            f"{label(held.manifest.key)}: an entry is a dotted name or a tuple, not {name!r}"
        )
    return [tuple(path)] if tuple(path) in contents.entries else []


def check_mapping(key: str, mapping: object) -> None:
    if not (mapping is None or isinstance(mapping, Mapping) or callable(mapping)):
        raise InvalidTypeError(
            f"{label(key)}: mapping must be a dict or a function, got {mapping!r:.80}"
        )


def recipe_for(mapping: NameMapping | None, path: Path) -> Recipe | None:
    if isinstance(mapping, Mapping):
        return mapping.get(path, mapping.get(entry_name(path)))
    return None if mapping is None else mapping(entry_name(path))


def mapped_container(held: HeldVersion, mapping: NameMapping | None, path: Path) -> Path | None:
    """The stored entry that a mapping gives for a container, which it need not expect."""
    with contextlib.suppress(Exception):
        if isinstance(recipe := recipe_for(mapping, path), str | tuple):
            [found] = paths_named(held, recipe)
            return found
    return None


def unknown_names(mapping: NameMapping | None, destination: list[Path]) -> list[Any]:
    """The names that a mapping has and the destination has not."""
    if not isinstance(mapping, Mapping):
        return []
    known = {*destination, *map(entry_name, destination)}
    return [name for name in mapping if name not in known]


# Says how a destination's names differ from the stored ones, and which mapping would mend that.
#
# A mapping is advised only if it is the one plain explanation: parts of the names that one side
# adds,
# a different prefix, or a well-known old name. It is tried on every name first, and must give each
# its own stored tensor of the right shape. Advice to map `weight` to the wrong one of two tensors
# of
# its shape would load wrong weights with no error, so where there is a choice, there is no advice.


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
