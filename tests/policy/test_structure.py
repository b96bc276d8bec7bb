"""Picks, tables as sets, graphs, text and alternatives are learned, and work wherever a policy does."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError, evaluate, export, load_policy, make_policy
from actorlearner.errors import EnvFault
from tests.games import toy_games
from tests.parts import plan_for, rollouts_of, stir, tensors, trainer_for
from tests.policy.structured import CASES, Largest, LargestRow, Neighbour, Order, Request, mean_reward
from tests.toys import Sampled, box

QUICK = {"algo": "ppo", "gamma": 0, "threads": 1, "test_episodes": 0, "hidden": [32, 32], "max_entities": 6}
LONG = ("graph", "two picks", "guessed pick", "one of")
slow = partial(pytest.param, marks=pytest.mark.slow)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def stirred(**options):
    return stir(make_policy(algo="ppo", **options))


@pytest.mark.parametrize("case", [pytest.param(CASES[x], id=x, marks=[pytest.mark.slow] * (x in LONG)) for x in CASES])
def test_it_is_learned_and_exported(train, tmp_path, case):
    policy = load_policy(train(**case, **QUICK, steps=10_000))
    assert mean_reward(policy, case["env"]()) > 0.85
    assert export(policy, tmp_path / "policy.pt2").exists()  # which checks the file against predict


@pytest.mark.slow
@each_case
def test_it_is_exported_to_onnx(train, tmp_path, case):
    pytest.importorskip("onnxruntime")
    assert export(train(**case, **QUICK, steps=500), tmp_path / "policy.onnx").exists()


@each_case
@pytest.mark.parametrize("core", ["none", "gru"])
def test_actors_and_the_learner_agree(case, core):
    plan = plan_for(**case, algo="ppo", core=core, core_size=8)
    policy = stir(trainer_for(plan).policy)
    first = rollouts_of(plan, policy)[0]
    policy.observe(first, lambda sums: sums)
    batch = tensors(rollouts_of(plan, policy)[0])
    torch.testing.assert_close(policy.unroll(batch).log_prob, batch.log_prob, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["pick", "text", *map(slow, ["guessed pick", "table", "graph", "one of"])])
def test_dqn_learns_it(train, name):
    policy = load_policy(train(**CASES[name], **QUICK | {"algo": "dqn"}, steps=5000))
    assert mean_reward(policy, CASES[name]["env"]()) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pick, then decide", "graph", "text"])
def test_it_is_learned_under_central_inference(train, name):
    result = train(**CASES[name], **QUICK, steps=16_000, actors=1, inference="central")
    assert mean_reward(load_policy(result), CASES[name]["env"]()) > 0.85


class Auction(toy_games.Race):
    """Offers one lot at the first move, and two from then on. It fails on a bid for any other."""

    def observation_space(self, agent):
        return spaces.Sequence(box(1))

    def observe(self, agent):
        return tuple(np.ones((min(2, self.moves + 1), 1), np.float32))

    def step(self, action):
        assert action is None or action < len(self.observe(None))
        super().step(action)


def test_central_inference_picks_no_absent_entity(train):
    assert train(env=Barred, picks=["jobs"], **QUICK, steps=1000, actors=1, inference="central").env_steps >= 1000


def test_a_game_picks_no_absent_entity(train):
    assert train(env=Auction, picks=["observation"], algo="ppo", steps=1000).env_steps >= 1000


@pytest.mark.parametrize("name", ["pick", "table"])
def test_shuffled_entities_shuffle_the_chances_and_absent_ones_have_none(name):
    policy = stirred(**CASES[name])
    jobs, order = np.random.default_rng(0).uniform(1, 2, (3, 2)), [2, 0, 1]
    padding = ((0, 2 * (name == "table")), (0, 0))
    first, second = (
        policy.action_probabilities({"jobs": np.pad(each, padding), "hour": [0]}) for each in (jobs, jobs[order])
    )
    np.testing.assert_allclose(second[:3], first[order], atol=1e-6)
    assert first[:3].std() > 1e-3 and not first[3:].any()


class Barred(Largest):
    def info(self):
        return {"action_mask": np.arange(self.most) > 0}

    def reward(self, action):
        assert 0 < action < len(self.jobs)
        return 0.0


def test_an_export_names_every_slot_or_refuses_what_a_mask_cannot_name(train, tmp_path):
    jobs = torch.ones(2, 9, 3)
    jobs[:, 8, 0], jobs[0, 3:] = 2, 0
    options = QUICK | {"picks": ["jobs"], "max_entities": 9}
    free = torch.export.load(export(train(env=Largest, **options, steps=6000), tmp_path / "a.pt2")).module()
    assert free(torch.zeros(2, 1), jobs)[1] == 8
    barred = torch.export.load(export(make_policy(env=Barred, **options), tmp_path / "b.pt2")).module()
    assert (barred(torch.zeros(2, 1), jobs, torch.ones(2, 5, dtype=bool)) >= 0).tolist() == [True, False]


@pytest.mark.parametrize("fast", [True, False])
def test_a_mask_applies_on_top_of_a_pick(fast):
    rollout = rollouts_of(plan_for(env=Barred, picks=["jobs"], algo="ppo", rollout_length=64, fast=fast))[0]
    assert set(rollout.actions["discrete"].flat) == {1, 2, 3, 4}


@pytest.mark.parametrize(("count", "mask"), [(0, [1, 1, 1, 1, 1]), (2, [0, 0, 0, 1, 1])])
def test_where_no_entity_can_be_picked_the_envs_mask_alone_decides(count, mask):
    policy, mask = stirred(env=Barred, picks=["jobs"]), np.array(mask, bool)
    chances = policy.action_probabilities({"jobs": np.ones((count, 2)), "hour": [0]}, action_masks=mask)
    np.testing.assert_allclose(chances, mask / mask.sum(), atol=1e-6)


class Overfull(Largest):
    def __init__(self):
        super().__init__(most=5)
        self.action_space = spaces.Discrete(3)


def test_more_entities_than_the_action_can_name_are_refused():
    with pytest.raises(EnvFault, match="jobs has more entities than the 3 that the action can name"):
        rollouts_of(plan_for(env=Overfull, picks=["jobs"], algo="ppo", max_entities=5))


@pytest.mark.parametrize("name", ["pick", "table"])
def test_a_policy_for_five_entities_plays_with_a_hundred(train, name):
    policy = load_policy(train(**CASES[name], **QUICK, steps=8000))
    env = CASES[name]["env"]
    jobs = np.ones((100, 2), np.float32)
    jobs[77, 0] = 2
    assert policy.predict({"jobs": jobs, "hour": [0]}, deterministic=True)[0] == 77
    assert evaluate(policy, partial(env, most=100), episodes=10).mean_return > 0.5  # chance has 0.17


def test_the_amount_follows_the_job_that_was_picked():
    policy = stirred(**CASES["pick, then decide"])
    obs = Order().reset(seed=1)[0]
    actions = [{"job": job, "amount": amount} for job in range(len(obs["jobs"])) for amount in range(2)]
    chances = torch.stack([policy.log_prob(obs, each).exp() for each in actions]).view(-1, 2)
    assert chances.sum().item() == pytest.approx(1, abs=1e-5)
    assert (chances[:, 0] / chances.sum(1)).std() > 1e-4


def test_renumbered_nodes_renumber_the_chances():
    policy, graph = stirred(**CASES["graph"]), Neighbour().reset(seed=0)[0]
    order = np.roll(np.arange(len(graph.nodes)), 1)
    renumbered = spaces.GraphInstance(graph.nodes[order], graph.edges, order.argsort()[graph.edge_links])
    first, second = map(policy.action_probabilities, (graph, renumbered))
    np.testing.assert_allclose(second[: len(order)], first[order], atol=1e-5)
    assert first[: len(order)].std() > 1e-3


@pytest.mark.parametrize("free_shapes", [True, False])  # a GPU and an export cannot leave the padding out
def test_a_graphs_padding_changes_nothing(monkeypatch, free_shapes):
    def ring(size):
        nodes, numbers = np.linspace(0, 1, size, dtype=np.float32)[:, None], np.arange(size)
        return spaces.GraphInstance(nodes, nodes, np.stack([numbers, np.roll(numbers, -1)], 1))

    policy = stirred(**CASES["graph"], max_entities=6, max_edges=8)
    alone = policy.action_probabilities(ring(3))
    for module in ("encoders", "inputs.graph"):
        monkeypatch.setattr(f"actorlearner.policy.{module}.has_free_shapes", lambda x: free_shapes)
    np.testing.assert_allclose(policy.action_probabilities([ring(3), ring(6)])[0], alone, atol=1e-6)
    assert alone[:3].std() > 1e-3


def test_a_users_encoder_gets_the_nodes_and_the_links():
    seen = []

    class Reader(torch.nn.Module):
        def __init__(self, observation_space):
            super().__init__()

        def forward(self, graph):
            seen.append(graph)
            return graph["observation"].sum(1)

    graph = Neighbour().reset(seed=0)[0]
    stirred(env=Neighbour, encoder=Reader).predict(graph)
    edges = seen[-1]["observation/edges"][0]
    assert edges[edges[:, -1] > 0, :2].tolist() == graph.edge_links.tolist()


def test_an_unknown_word_changes_nothing(train):
    policy = load_policy(train(env=Request, **QUICK, steps=2000))
    texts = ["milk before tea", "milk, please, before tea", "tea before milk"]
    plain, polite, other = (policy.action_probabilities({"order": text, "hour": [0]}) for text in texts)
    np.testing.assert_array_equal(plain, polite)
    assert np.abs(plain - other).max() > 0.01


def test_text_that_never_changes_is_not_read():
    class Motto(Request):
        def observe(self):
            return super().observe() | {"order": "go on"}

    plan = plan_for(env=Motto, algo="ppo")
    trainer = trainer_for(plan)
    trainer.policy.observe(rollouts_of(plan)[0], lambda sums: sums)
    assert "native" in trainer.path
    assert trainer.policy.input_of["order"].is_silent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": Largest, "picks": ["job"]}, "sets are: jobs"),
        ({"env": LargestRow, "picks": ["jobs"]}, "--observation-kinds KEY=set"),
        ({"env": Order, "picks": ["jobs"]}, "must say which choice"),
        ({"env": Largest, "observation_kinds": {"hour": "set"}}, r"a Box of \[rows, features\]"),
        ({"env": Neighbour, "max_edges": 10**9}, "Lower --max-edges"),
        ({"env": partial(Sampled, spaces.Sequence(box(9))), "max_entities": 10**8}, "Lower --max-entities"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(options, message):
    with pytest.raises(UsageError, match=message):
        make_policy(algo="ppo", **options)
