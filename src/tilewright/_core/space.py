"""Spaces: proposals filtered by named rules."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Rule(Generic[T]):
    name: str
    allows: Callable[[T], bool]


@dataclass(frozen=True)
class Space(Generic[T]):
    members: tuple[T, ...]
    rejected: dict[T, str]  # by the name of the first rule broken

    @classmethod
    def of(cls, proposals: Iterable[T], rules: Sequence[Rule[T]]) -> "Space[T]":
        members, rejected = [], {}
        for proposal in dict.fromkeys(proposals):
            for rule in rules:
                if not rule.allows(proposal):
                    rejected[proposal] = rule.name
                    break
            else:
                members.append(proposal)
        return cls(tuple(members), rejected)
