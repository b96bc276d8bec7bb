"""Describes what a run folder's JSON files hold. docs/runs.md and docs/evaluation.md explain the entries."""

from typing import NotRequired, TypedDict

Row = dict[str, float]  # a line of metrics.jsonl. Algorithms, envs and callbacks each add names of their own


class ScoreSummary(TypedDict, total=False):
    """Is a score as `eval --json` prints it. The entries from `against` to `sides` come with an opponent."""

    episodes: int
    mean_return: float | None
    interval: list[float] | None
    policy_returns: dict[str, float]
    against: str | None
    wins: int
    draws: int
    losses: int
    win_rate: float
    win_rate_interval: list[float]
    draw_rate: float
    draw_rate_interval: list[float]
    loss_rate: float
    loss_rate_interval: list[float]
    sides: dict[str, dict[str, int]]
    conditions: dict[str, object]
    success_rate: float
    capped: int
    returns: list[float]
    lengths: list[int]
    seeds: dict[str, float | None]  # the mean return of each, for a folder of seeds
    info: dict[str, list[float]]
    last_info: dict[str, list[float | None]]


class Summary(TypedDict):
    """Is summary.json. Only rank 0 has the entries from `bottleneck` on."""

    env_steps: int
    train_seconds: float
    steps_per_second: float
    episodes: int
    mean_return_100: float | None
    stop_reason: str
    actor_restarts: int
    max_policy_lag: int
    rollouts: dict[str, int]
    updates: int
    gradient_steps: int
    learned: bool | None
    returns_mislead: NotRequired[bool]  # since slow play earns more in an episode
    signal: NotRequired[int]
    error: NotRequired[str]
    league: NotRequired[Row]
    bottleneck: NotRequired[str | None]
    bottleneck_advice: NotRequired[str | None]
    checkpoint: NotRequired[str | None]
    best_checkpoint: NotRequired[str | None]
    samples: NotRequired[bool]
    play_off_steps: NotRequired[int]
    costs: NotRequired[dict[str, float]]  # of the policy that the run stands behind, under --limit
    keeps_limits: NotRequired[bool]
    test: NotRequired[ScoreSummary]
