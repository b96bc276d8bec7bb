"""Games are learned, saved, scored and refused as a user would see it."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from actorlearner import UsageError, cli, evaluate, load_policy
from tests import toys as plain_toys
from tests.commands import accounted_for, checkpoint, free_port, metrics, summary
from tests.games import toy_games as toys

QUICK = {"envs_per_actor": 16, "rollout_length": 16, "quiet": True}
TOYS = "tests.games.toy_games"


def scored(capsys, *words):
    capsys.readouterr()
    assert cli.main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def last(result, name):
    return [row[name] for row in metrics(result.run_dir) if name in row][-1]


def test_agents_with_different_spaces_learn_a_policy_each(train, capsys, tmp_path):
    result = train(env=toys.Hunt, algo="ppo", lr=5e-3, epochs=4, minibatch_size=64, steps=9000, **QUICK)
    assert result.env_steps == result.episodes == 12 * 16 * 16 * 3
    assert last(result, "episode/return/hunter") > 0.9
    assert last(result, "loss/value/hunter") != last(result, "loss/value/prey")
    assert [load_policy(result, name="hunter").predict(cue)[0] for cue in (4, 5, 6)] == [0, 1, 2]
    assert load_policy(result, name="prey").predict(np.float32([0.5, -1]))[0] == pytest.approx([0.5], abs=0.2)
    with pytest.raises(UsageError, match="has the policies hunter, prey"):
        load_policy(result)
    assert scored(capsys, result.run_dir)["policy_returns"] == {"hunter": 1, "prey": pytest.approx(0, abs=0.2)}
    resumed = train(env=toys.Hunt, run_dir=result.run_dir, resume_if_exists=True, steps=10_000, quiet=True)
    assert resumed.mean_return_100 > 0.4


@pytest.mark.parametrize(
    ("policy_map", "names"),
    [("separate", ["hunter_0", "hunter_1", "prey_0"]), (["*_1=lone", "h*=pack", "*=rest"], ["pack", "lone", "rest"])],
)
def test_a_policy_map_names_the_policies(train, policy_map, names):
    result = train(env=toys.Hunt, policy_map=policy_map, steps=1, **QUICK)
    assert list(checkpoint(result.run_dir)["policies"]) == names


def test_a_policy_whose_agent_never_moves_is_left_as_it_is(train):
    result = train(env=partial(toys.Race, 1), policy_map="separate", algo="impala", steps=512, **QUICK)
    saved = checkpoint(result.run_dir)["policies"]
    assert [saved[name]["parts"]["optimiser"]["updates"] for name in ("first", "second")] == [2, 0]
    assert last(result, "episode/return/second") == -1


@pytest.mark.parametrize("env", [toys.Secret, toys.SecretWithState])
def test_only_a_central_critic_values_what_no_agent_sees(train, env, messages):
    options = QUICK | {"env": env, "algo": "ppo", "policy_map": "separate", "lr": 5e-3, "steps": 3000, "quiet": False}
    alone, central = train(**options), train(**options, central_critic=True)
    assert last(alone, "learner/explained_variance/a") < 0.1
    assert last(central, "learner/explained_variance/a") > 0.95
    assert sum("updates run in the native kernels" in line for line in messages) == 2
    assert load_policy(central, name="b").predict(np.float32([1]))[0] in (0, 1)


def test_a_central_critic_sees_the_state_beside_an_encoder_of_ones_own(train):
    options = {"algo": "ppo", "lr": 5e-3, "steps": 3000, "encoder": lambda space: nn.Linear(1, 16)}
    result = train(env=toys.SecretWithState, policy_map="separate", central_critic=True, **options, **QUICK)
    assert last(result, "learner/explained_variance/a") > 0.9


def test_a_games_policies_start_a_new_run_and_are_scored_from_python(train):
    first = train(env=toys.SecretWithState, policy_map="separate", central_critic=True, steps=1, **QUICK)
    second = train(env=toys.SecretWithState, warm_start=first, lr=0, steps=1, **QUICK)
    before, after = (load_policy(run, name="b") for run in (first, second))
    assert torch.equal(before.network.output.weight, after.network.output.weight)
    assert len(evaluate(second, episodes=2).returns) == len(evaluate(after, episodes=2, against="random").returns) == 2
    with pytest.raises(UsageError, match="whole game's state"):
        after.value(np.float32([1]))


def test_central_inference_serves_several_policies(train):
    options = {"algo": "ppo", "lr": 5e-3, "epochs": 4, "steps": 9000, "actors": 1, "inference": "central"}
    result = train(env=toys.Hunt, **options, **QUICK)
    assert last(result, "episode/return/hunter") > 0.9
    assert result.rollouts["dropped"] == 0


def test_an_export_needs_no_state(train, tmp_path, capsys):
    result = train(env=toys.SecretWithState, policy_map="separate", central_critic=True, steps=1, **QUICK)
    assert cli.main(["export", str(result.run_dir), "--name", "b", "--out", str(tmp_path / "b.pt2")]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "input " in line] == ["observation"]


def test_self_play_learns_nim_and_its_league_survives_a_resume(train, capsys, messages):
    options = QUICK | {"env": toys.Nim, "algo": "ppo", "lr": 5e-3, "self_play": True, "league_size": 3, "quiet": False}
    result = train(**options, steps=12_000, league_every=1500)
    assert [load_policy(result).predict(n, action_masks=np.arange(3) < n)[0] for n in (10, 7, 6, 5, 3, 2)] == [
        2,
        3,
        2,
        1,
        3,
        2,
    ]
    league = result.league
    assert league["league/size"] == 3
    assert league["league/rating"] > 50
    assert league["league/win_rate/random"] > 0.75
    assert any("rating" in line and "% against random" in line for line in messages)
    before = checkpoint(result.run_dir)
    assert before["kept"]["best"]["conditions"]["source"] == "league"
    assert before["kept"]["best"]["step"] > 4000
    score = scored(capsys, result.run_dir, "--against", "random", "--episodes", 200)
    assert score["sides"]["first"] == {"wins": 100, "draws": 0, "losses": 0}
    assert score["wins"] + score["losses"] == 200
    train(**options, steps=result.env_steps + 1, league_every=10**6, run_dir=result.run_dir, resume_if_exists=True)
    after = checkpoint(result.run_dir)["league"]
    assert list(after["past"]) == list(before["league"]["past"])
    assert after["rating"] == pytest.approx(league["league/rating"], abs=40)


def test_fixed_opponents_are_functions_and_runs(train, capsys, tmp_path):
    first = train(env=toys.Higher, opponents=[toys.zero], lr=2e-2, steps=8000, **QUICK)
    assert last(first, "episode/return") > 0.9
    assert "league/rating" not in first.league
    score = scored(capsys, first.run_dir, "--against", f"{TOYS}:one_if_first", "--episodes", 10)
    assert (score["wins"], score["draws"], score["losses"]) == (5, 5, 0)
    assert score["sides"]["first"]["wins"] == score["sides"]["second"]["draws"] == 5
    assert score["win_rate_interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert score["loss_rate_interval"] == pytest.approx([0, 0.2775], abs=1e-4)
    second = train(env=toys.Higher, opponents=[first.run_dir], hidden=[8], core="gru", lr=0, steps=1000, **QUICK)
    assert last(second, "episode/return") == pytest.approx(-0.5, abs=0.2)
    assert second.league[f"league/win_rate/{first.run_dir.name}"] < 0.1
    scored(capsys, first.run_dir, "--against", second.run_dir, "--episodes", 2, "--video", tmp_path / "film.gif")
    assert Image.open(tmp_path / "film.gif").n_frames == 6


def test_replay_learns_a_turn_based_game(train):
    options = {"replay_start": 500, "target_period": 25, "updates_per_step": 0.125, "n_step": 1}
    result = train(env=toys.Nim, algo="dqn", opponents="random", steps=8000, **options, **QUICK)
    assert [load_policy(result).predict(n, action_masks=np.arange(3) < n)[0] for n in (6, 5, 3, 2)] == [2, 1, 3, 2]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"env": plain_toys.Toy, "self_play": True}, "--self-play needs several agents"),
        ({"env": plain_toys.Toy, "tuple_agents": True}, "--tuple-agents needs Tuple spaces"),
        ({"env": toys.Hunt, "policy_map": "shared"}, "gives hunter_0 and prey_0 one policy"),
        ({"env": toys.Hunt, "policy_map": "hunter_*=pack"}, "gives prey_0 no policy"),
        ({"env": toys.Hunt, "policy_map": "wolf*=pack *=rest"}, r"wolf\* matches none of the agents"),
        ({"env": toys.Hunt, "policy_map": "seperate"}, "takes shared, separate, or pairs"),
        ({"env": toys.Hunt, "self_play": True}, "--self-play needs one policy for all agents"),
        ({"env": toys.Hunt, "algo": "dqn"}, "needs discrete actions"),
        ({"env": toys.Nim, "double_buffer": True}, "--double-buffer does not work with several agents"),
        ({"env": toys.Nim, "algo": "dqn", "hindsight": True}, "--hindsight does not work with several agents"),
        ({"env": toys.Nim, "algo": "dqn", "replay_size": 300, "replay_start": 1}, r"two batches of rollouts \(512"),
        ({"env": toys.Nim, "algo": "dqn", "central_critic": True, "duelling": False}, "drop --no-duelling"),
        ({"env": toys.Nim, "self_play": True, "inference": "central", "actors": 1}, "drop --inference central"),
        ({"env": toys.Nim, "opponents": "nobody"}, "there is no opponent at"),
        ({"env": toys.Nim, "opponents": f"{TOYS}:nobody"}, "has no 'nobody'"),
        ({"env": toys.Nim, "eval_env": toys.Race, "eval_every": 10}, "no policy can play first"),
        ({"env": partial(toys.Crowd, {}), "central_critic": True}, r"needs the env's state\(\)"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(train, tmp_path, options, named):
    with pytest.raises(UsageError, match=named):
        train(**options)
    assert not any(tmp_path.iterdir())


def test_check_describes_a_game(capsys, monkeypatch):
    monkeypatch.setattr("actorlearner.tools.check._SECONDS", 0.05)
    assert cli.main(["check", "--env", f"{TOYS}:Shifts", "--policy-map", "separate"]) == 0
    said = capsys.readouterr().out
    assert "policy late plays late" in said
    assert "mean return 2.00 for early" in said
    assert "mean return 4.00 for late" in said


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("tictactoe", {}),
        ("connect-four", {}),
        ("spread", {}),
        ("foraging", {}),
        (None, {"env": "pettingzoo.classic.tictactoe_v3:env", "core": "lstm", "self_play": True}),
        (None, {"env": "pettingzoo.classic.rps_v2:parallel_env", "central_critic": True}),
        (None, {"env": "pettingzoo.classic.rps_v2:env", "algo": "dqn", "replay_start": 16, "self_play": True}),
        (None, {"env": "mpe2.simple_speaker_listener_v4:env", "algo": "appo", "central_critic": True}),
    ],
    ids=str,
)
def test_published_games_train(train, source, options):
    result = train(source, **options, envs_per_actor=2, rollout_length=30, steps=200, quiet=True)
    assert result.episodes or source == "foraging"
    assert all(np.isfinite(value) for name, value in metrics(result.run_dir)[-1].items() if "loss/" in name)


def test_actors_play_a_league_and_evaluations_play_its_fixed_opponent(train):
    options = {"self_play": True, "opponents": [toys.zero], "league_every": 1000, "eval_every": 1500}
    result = train(env=toys.Higher, actors=1, lr=2e-2, steps=6000, **options, **QUICK)
    assert accounted_for(result.summary)
    assert result.league["league/size"] > 3
    assert result.test["against"] == "zero"
    assert result.test["wins"] == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "Nim --self-play --actors 1",
        "Nim --self-play --actors 0 --algo ppo --core gru --cutoff-share 0.5",
        "Nim --self-play --actors 1 --algo ppo --rank-data split",
        "Hunt --actors 1 --algo ppo --rank-data shared --central-critic",
        "Race --env-kwargs length=1 --actors 0 --policy-map separate",
    ],
)
def test_several_learners(commands, tmp_path, words):
    commands.run(f"train --env {TOYS}:{words} --learners 2 --envs-per-actor 16 --steps 20k --run-dir run")
    ended = summary(tmp_path / "run")
    assert ended["stop_reason"] == "steps"
    assert "self-play" not in words or ended["league"]["league/win_rate/random"] > 0.6


@pytest.mark.slow
def test_a_remote_actor_gets_another_runs_policy_from_the_learner(commands, train, tmp_path):
    first = train(env=toys.Higher, opponents=[toys.zero], lr=2e-2, steps=8000, **QUICK)
    address = f"tcp://127.0.0.1:{free_port()}"
    words = f"--self-play --opponents {first.run_dir} --lr 0.02 --steps 30k --run-dir run --bind {address}"
    learner = commands.start(f"learner --env {TOYS}:Higher {words}")
    learner.says("start actors with")
    first.run_dir.rename(tmp_path / "moved")
    commands.run(f"actor --connect {address} --env {TOYS}:Higher")
    learner.ends()
    assert summary(tmp_path / "run")["league"][f"league/draw_rate/{first.run_dir.name}"] > 0.9
