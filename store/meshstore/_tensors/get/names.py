"""Finds the stored entry that a name means, applies `mapping=`, and reports names that differ.

An entry's *path* is the tuple of keys that leads to it, such as `("model", "0.weight")`. Its
*dotted name* joins those with dots. Users may give either.
"""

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

from .source import HeldVersion

EntryName = str | int | Sequence[str | int]
NameMapping = Mapping[Any, Recipe] | Callable[[str], Recipe | None]


def find_entry(options: Sequence[tuple[HeldVersion, Any]], asked: str) -> tuple[HeldVersion, Path]:
    """Return the one entry that a name means, or raise if there is none or several.

    `options` pairs each version to search with the name to look for in it. `asked` is the key that
    the caller gave. In that key's own version, a name may also be a prefix of flat names, and the
    version's contents then change to have those in a dict.
    """
    held, name = options[0]
    is_own_version = held.manifest.key == asked or not held.manifest.generation  # files have no key
    if is_own_version and isinstance(name, str) and not paths_named(held, name):
        held.contents = held.contents.nested(name, label(asked))
    matches = [(held, path) for held, name in options for path in paths_named(held, name)]
    if len(matches) > 1:
        meanings = " or ".join(f"{path} of key {held.manifest.key!r}" for held, path in matches)
        raise InvalidValueError(
            f"{label(asked)}: the name is ambiguous, as it could mean entry {meanings}. Name the "
            "entry by the tuple that you mean."
        )
    if not matches:
        held, name = options[-1]
        beside = "" if held.manifest.key == asked else f"{label(asked)} is not in the store, and "
        raise NotFoundError(
            f"{beside}{label(held.manifest.key)} has no entry {name!r}; ts.stat lists its entries."
        )
    return matches[0]


def paths_named(held: HeldVersion, name: object) -> list[Path]:
    """Return the entries that have this path or dotted name.

    If a dotted name finds none, it is compared again without what torch's module wrappers add, such
    as `_orig_mod.`.
    """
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
    """Return what the mapping gives for a destination's entry, or None if it gives nothing."""
    if isinstance(mapping, Mapping):
        return mapping.get(path, mapping.get(entry_name(path)))
    return None if mapping is None else mapping(entry_name(path))


def mapped_container(held: HeldVersion, mapping: NameMapping | None, path: Path) -> Path | None:
    """Return the stored entry that the mapping gives for a container, if it gives exactly one.

    A mapping function may have been written for the names of tensors only, so its errors are
    ignored.
    """
    with contextlib.suppress(Exception):
        if isinstance(recipe := recipe_for(mapping, path), str | tuple):
            [found] = paths_named(held, recipe)
            return found
    return None


def unknown_names(mapping: NameMapping | None, destination: list[Path]) -> list[Any]:
    """Return the keys of a dict mapping that name nothing in the destination."""
    if not isinstance(mapping, Mapping):
        return []
    known = {*destination, *map(entry_name, destination)}
    return [name for name in mapping if name not in known]


# The report of a mismatch.


SAMPLES = 24  # missing names from which rules are guessed
MAX_RULES = 4  # in one suggested mapping
_OLD_NAMES = {("weight", "gamma"), ("bias", "beta"), ("gamma", "weight"), ("beta", "bias")}

_Report = TypeVar("_Report", MismatchError, MismatchWarning)


def listed(names: Sequence[str], most: int = 20) -> str:
    """Format names for a message, at most `most` of them."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return f"{list(names[:most])}{more}"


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
    found = {name: new for name in wanted if (new := _renamed(rules, name)) in offered}
    is_sound = len(set(found.values())) == len(found)
    return found if is_sound and all(wanted[n] == offered[new] for n, new in found.items()) else {}


def _find_rules(
    wanted: dict[str, Shape], offered: dict[str, Shape]
) -> tuple[list[_Rule], list[_Rule]]:
    """Search greedily for rules that each match more names and lose none.

    Returns the rules and an empty list. If the first rule has equally good rivals that lead to
    other tensors, it returns no rules and those rivals. Rivals at a later step give two empty
    lists.
    """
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
