"""What cannot fit in memory is refused in one line."""

from functools import partial

import pytest
from gymnasium import spaces

from actorlearner import UsageError
from actorlearner.processes import hardware
from tests import toys
from tests.parts import plan_for
from tests.policy.test_sequences import Crowd
from tests.toys import box


@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        (partial(toys.Sampled, box(1), spaces.Discrete(10**6)), {}, "1,000,000 values.* or lower --envs-per-actor"),
        (partial(toys.Sampled, box(1), spaces.Discrete(10**9)), {}, r"1,000,000,000 values.* with MultiDiscrete\.$"),
        (Crowd, {"max_entities": 10**9}, "takes 24.0 GB at each step. Lower --max-entities"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_it_is_allocated(monkeypatch, env, options, said):
    monkeypatch.setattr(hardware, "memory", lambda: 4 * 10**9)
    with pytest.raises(UsageError, match=said):
        plan_for(env=env, algo="ppo", envs_per_actor=8, rollout_length=64, **options)
