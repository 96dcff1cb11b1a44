"""Weighted round robin by virtual time, in which members pay only for what they were served."""

import heapq
import math
from collections.abc import Collection, Sequence
from typing import TypeVar


class Member:
    """Something that takes turns. Serving it one message moves its turn on by 1 / weight."""

    __slots__ = ("turn", "weight")

    def __init__(self, weight: int = 1) -> None:
        self.turn: float | None = None  # None joins level with the others, with no credit saved
        self.weight = weight

    def turns(self, count: int) -> list[float]:
        """The virtual times of its next messages."""
        start, step = self.turn or 0.0, 1 / self.weight
        return [start + step * n for n in range(1, count + 1)]

    def charge(self, served: int) -> None:
        self.turn = (self.turn or 0.0) + served / self.weight


M = TypeVar("M", bound=Member)


def deal(members: Collection[M], count: int, most_members: int) -> list[tuple[M, int]]:
    """Share out `count` messages among the members whose turn is soonest."""
    level = min((member.turn for member in members if member.turn is not None), default=0.0)
    for member in members:
        if member.turn is None:
            member.turn = level
    if len(members) == 1:
        return [(member, count) for member in members]
    chosen = heapq.nsmallest(min(count, most_members), members, key=_next_turn)
    shares = _whole_rounds(chosen, count)
    heap = [(_next_turn(m) + shares[index] / m.weight, index) for index, m in enumerate(chosen)]
    heapq.heapify(heap)
    for _ in range(count - sum(shares) if heap else 0):
        turn, index = heap[0]
        shares[index] += 1
        heapq.heapreplace(heap, (turn + 1 / chosen[index].weight, index))
    return [(member, share) for member, share in zip(chosen, shares, strict=True) if share]


def _whole_rounds(members: Sequence[Member], count: int) -> list[int]:
    """Most of the deal at once: raise those that are behind to one level, as water would."""
    level, weights, volume = math.inf, 0, float(count)
    for turn, weight in sorted((member.turn or 0.0, member.weight) for member in members):
        if turn < level:
            weights, volume = weights + weight, volume + turn * weight
            level = volume / weights
    return [max(0, int((level - (member.turn or 0.0)) * member.weight)) for member in members]


def _next_turn(member: Member) -> float:
    return (member.turn or 0.0) + 1 / member.weight
