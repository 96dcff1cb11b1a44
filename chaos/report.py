"""A campaign's verdict and figures."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from statistics import median


@dataclass
class Report:
    violations: dict[str, list]
    figures: dict[str, object]

    @property
    def broken(self):
        return {name: offenders for name, offenders in self.violations.items() if offenders}

    def __str__(self):
        lines = [f"{name}: {value}" for name, value in self.figures.items()]
        for name, offenders in self.violations.items():
            examples = f", such as {offenders[:5]}" if offenders else ""
            lines.append(f"{name}: {len(offenders):,}{examples}")
        return "\n".join([*lines, "FAILED" if self.broken else "passed"])


def figures(evidence, endings):
    """`endings` holds each fault's kind and the time at which it ended.

    The time to recover runs from then until every message written before has been delivered. As
    faults overlap, it includes whatever later ones did to those messages.
    """
    first = {}
    for number, _, at in evidence.deliveries:
        first.setdefault(number, at)
    trips = sorted(
        (fact.written_ms / 1000, first[number])
        for number, fact in evidence.facts.items()
        if fact.role == "usual" and number in first
    )
    written = [start for start, _ in trips]
    caught_up = [0, *accumulate((end for _, end in trips), max)]
    recoveries = defaultdict(list)
    for kind, at in sorted(endings):
        for name in ("all faults", kind):
            recoveries[name].append(max(0, caught_up[bisect_right(written, at)] - at))
    repeats = len(evidence.deliveries) - len(first)
    return {
        "messages": f"{len(evidence.facts):,}",
        "repeats": f"{repeats:,} ({repeats / max(len(first), 1):.2%})",
        "inbox effects": f"{len(evidence.effects):,}",
        "from enqueue to delivery": _spread([end - start for start, end in trips] or [0]),
        **{
            kind.replace("_", " "): f"{len(times)}, recovery {_spread(times)}"
            for kind, times in recoveries.items()
        },
    }


def _spread(seconds):
    seconds = sorted(seconds)
    high = seconds[int(len(seconds) * 0.95)]
    return f"median {median(seconds):.2f} s, 95% {high:.2f} s, longest {seconds[-1]:.2f} s"
