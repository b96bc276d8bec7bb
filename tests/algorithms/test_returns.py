import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actorlearner.returns import gae, greedy_values, n_step_targets, vtrace
from tests.commands import ROOT

REFERENCE = ROOT.parent / "shared" / "reference" / "returns.json"


def cases(kind):
    if not REFERENCE.exists():
        pytest.skip("the reference vectors are not beside this checkout")
    found = json.loads(REFERENCE.read_text())[kind]
    assert found
    for case in found:
        del case["name"]
        yield {name: torch.from_numpy(np.array(x)) if isinstance(x, list) else x for name, x in case.items()}


@pytest.mark.parametrize("function", [vtrace, gae])
def test_matches_the_reference(function):
    for case in cases(function.__name__):
        expected = case.pop("targets").double(), case.pop("advantages").double()
        torch.testing.assert_close(tuple(function(**case)), expected, atol=1e-9, rtol=1e-9)


def test_n_step_targets_match_the_reference():
    for case in cases("n_step_double_q"):
        values = greedy_values(case.pop("next_q_online"), case.pop("next_q_target"))
        targets, _ = case.pop("targets"), case.pop("bootstrap_values")
        torch.testing.assert_close(n_step_targets(**case, bootstrap_values=values), targets, atol=1e-9, rtol=1e-9)


@st.composite
def steps(draw):
    rng, shape = np.random.default_rng(draw(st.integers(0, 2**32))), (draw(st.integers(1, 19)), 2)
    arrays = {name: rng.normal(size=shape) for name in ("rewards", "values", "next_values", "log_rhos")}
    arrays |= {name: rng.random(shape) < 0.15 for name in ("terminated", "truncated")}
    factors = {name: draw(st.floats(0, 1)) for name in ("gamma", "lam")}
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | factors


def explicit_errors(case, rho_max, c_max):
    """Equation 1 of the IMPALA paper, term by term."""
    rhos, errors = case["log_rhos"].exp(), torch.zeros_like(case["values"])
    for s, b in np.ndindex(*errors.shape):
        weight = 1.0
        for t in range(s, len(errors)):
            bootstrap = 0 if case["terminated"][t, b] else case["gamma"] * case["next_values"][t, b]
            errors[s, b] += (
                weight * min(rhos[t, b], rho_max) * (case["rewards"][t, b] + bootstrap - case["values"][t, b])
            )
            if case["terminated"][t, b] or case["truncated"][t, b]:
                break
            weight = weight * case["gamma"] * case["lam"] * min(rhos[t, b], c_max)
    return errors


@given(steps(), st.floats(0.5, 3), st.floats(0.5, 3))
def test_vtrace_equals_the_explicit_sum(case, rho_max, c_max):
    found = vtrace(**case, rho_max=rho_max, c_max=c_max)
    torch.testing.assert_close(found.targets, case["values"] + explicit_errors(case, rho_max, c_max))


@given(steps())
def test_gae_equals_the_explicit_sum_and_vtrace_on_policy(case):
    case["log_rhos"].zero_()
    found = gae(**{name: value for name, value in case.items() if name != "log_rhos"})
    torch.testing.assert_close(found.advantages, explicit_errors(case, 1, 1))
    torch.testing.assert_close(found, vtrace(**case))


@given(steps(), st.data())
def test_two_episodes_in_one_rollout_are_estimated_as_each_alone(case, data):
    cut = data.draw(st.integers(1, len(case["values"])))
    case["truncated"][cut - 1] = True
    case["values"][cut:] += 1000

    def part(rows):
        return vtrace(**{name: value[rows] if torch.is_tensor(value) else value for name, value in case.items()})

    for whole, *parts in zip(vtrace(**case), part(slice(cut)), part(slice(cut, None)), strict=True):
        torch.testing.assert_close(whole, torch.cat(parts))
