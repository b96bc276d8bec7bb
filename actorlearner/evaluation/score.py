"""Summarises the episodes of an evaluation."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from actorlearner.runs.console import number


@dataclass
class Score:
    """Holds the raw return and the length of each episode."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capped: int = 0  # how many of them were cut off
    success_rate: float | None = None  # if any ended with info["is_success"]

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def interval(self) -> list[float] | None:
        """Returns Student's 95% confidence interval of the mean, or None for fewer than two episodes."""
        if (count := len(self.returns)) < 2:
            return None
        half = _student(count - 1) * statistics.stdev(self.returns) / math.sqrt(count)
        return [statistics.fmean(self.returns) + side * half for side in (-1, 1)]

    def success(self) -> dict[str, float]:
        """Returns the success rate by its name, if there is one."""
        return {} if self.success_rate is None else {"success_rate": self.success_rate}

    def describe(self) -> dict[str, Any]:
        head = {"episodes": len(self.returns), "mean_return": self.mean_return, "interval": self.interval}
        return head | self.success() | {"capped": self.capped, "returns": self.returns, "lengths": self.lengths}

    def __str__(self) -> str:
        if self.mean_return is None:
            return "no episode with a finite return"
        text = f"mean return {number(self.mean_return)} over {len(self.returns)} episode{'s' * (len(self.returns) > 1)}"
        text += f", {self.capped} of them capped" if self.capped else ""
        if interval := self.interval:
            spread = f"deviation {number(statistics.pstdev(self.returns))}, from {min(self.returns):g}"
            text += f" (95% interval {' to '.join(map(number, interval))}; {spread} to {max(self.returns):g})"
        return text if self.success_rate is None else f"{text}; success rate {self.success_rate:.0%}"


def _student(freedom: int) -> float:
    """Returns the 97.5% point of the t distribution to 0.001: past the first few, by its series in 1 / freedom."""
    if freedom <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[freedom - 1]
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))
