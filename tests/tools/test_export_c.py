"""A policy in C acts as `predict` does, compiles cleanly, and refuses what is no proper input."""

import shutil
import subprocess
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from actorlearner import RunFailed, UsageError, load_policy
from actorlearner.cli import main
from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces import Role, Spaces
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.encoders import ACTIVATIONS
from actorlearner.policy.policy import Policy
from actorlearner.tools.export.c import network
from actorlearner.tools.export.writing import export
from tests import toys
from tests.envs.test_spaces import ACTIONS
from tests.parts import stir
from tests.policy import structured
from tests.policy.test_agreement import prepared
from tests.tools.test_export import EVERY_ACTION, PPO, Own, slow
from tests.toys import box, image

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
STRICT = ["-O2", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
COMPILERS = [["gcc", "-std=c99"], ["clang", "-std=c99"], ["g++", "-x", "c++"], ["clang++", "-x", "c++"]]


def sampled(observation, action=ACTIONS["box"], **options):
    return {"env": partial(toys.Sampled, observation, action), "hidden": [20, 9], **options}


MIXED = spaces.Dict(
    view=image(3, 6, 5),
    state=spaces.Tuple([spaces.MultiDiscrete([3, 2], start=[5, -1]), box(2, dtype=np.float64), spaces.MultiBinary(3)]),
    things=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), place=box(2))),
)
CLOCK = box(2, low=1.7e9, high=1.7e9 + 10, dtype=np.float64)
FEEDBACK = {"core_sees": ["action", "reward"], "core_size": 7, "core_layers": 2}
CASES = {
    "mixed": sampled(MIXED, EVERY_ACTION, core="lstm", separate_critic=True, **FEEDBACK),
    "gru": sampled(box(3), core="gru", **FEEDBACK),
    "sac": sampled(box(3), box(2, low=-3, high=5), algo="sac"),
    "masked dqn": {"env": partial(toys.Masked, (2, 7, 4)), "algo": "dqn"},
    "masked": {"env": partial(toys.Masked, (3, 4), "observation"), "normalise_observations": False},
    "clock": sampled(CLOCK, CLOCK),
    "flags": sampled(box(2, 5, 4, low=0, high=1, dtype=bool)),
    "critic": sampled(spaces.Dict(a=box(2), b=box(3)), critic_only=["b"], core="gru", core_size=5),
    **{name: case for name, case in structured.CASES.items() if "pick" in name or name == "table"},
    "strided": sampled(image(3, 20, 24)),
    "screen": sampled(image(36, 40, 1)),
    "frames": sampled(image(2, 16, 17, 3), normalise_observations=False),
    "dqn picks": {**structured.CASES["pick, then decide"], "algo": "dqn"},
    **{name: sampled(box(3), activation=name) for name in ACTIVATIONS},
}
QUICK = ("mixed", "sac", "masked dqn", "clock", "table", "pick, then decide", "two picks")


def compiles_cleanly(path):
    for compiler in (each for each in COMPILERS if shutil.which(each[0])):
        subprocess.run([*compiler, *STRICT, "-c", path.name, "-o", "policy.o"], cwd=path.parent, check=True)


def output_of(path, body):
    """Runs some statements in a C program, which stops at an index out of bounds."""
    program = f'#include <math.h>\n#include <stdio.h>\n#include "{path.stem}.h"\nint main(void) {{ {body} }}'
    (path.parent / "main.c").write_text(program)
    flags = ["-fsanitize=undefined", "-fno-sanitize-recover=all", "-lm"]
    subprocess.run(["cc", "main.c", path.name, *flags], cwd=path.parent, check=True)
    return subprocess.check_output([path.parent / "a.out"], text=True).split()


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_the_file_acts_and_draws_as_predict_does(tmp_path, name):
    policy, path = prepared(CASES[name])[1], tmp_path / "policy.c"
    policy.samples = name not in ("clock", "flags", "critic")
    policy.epsilon.fill_(0.5 * ("dqn" in name or name == "sac"))
    said = export(policy, path).splitlines()[-1]
    assert "are the same." in said or float(said.split()[-1][:-1]) < 1e-4
    assert sorted(each.name for each in tmp_path.iterdir()) == ["policy.c", "policy.h"]
    compiles_cleanly(path)


def test_the_check_finds_a_fault_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_activated", lambda code, activation, x: x)
    with pytest.raises(RunFailed, match="its action differs"):
        export(prepared(sampled(box(3)))[1], tmp_path / "policy.c")
    assert not any(tmp_path.iterdir())


def test_a_flat_box_has_the_fixed_signature_and_bad_input_writes_nothing(tmp_path):
    seen = box(2, low=-np.inf, high=9, dtype=np.float64)
    policy, path = prepared(sampled(seen, box(1, low=-2, high=2), core="gru", core_size=3))[1], tmp_path / "pilot.c"
    assert "int pilot_act(const float *observation, float *state, float *action);" in export(policy, path)
    printed = output_of(
        path,
        """float seen[][2] = {{1, 2}, {NAN, 2}, {INFINITY, 2}, {-INFINITY, 0}, {1, 2}};
        float state[PILOT_STATE_SIZE] = {0}, action[PILOT_ACTION_SIZE];
        for (int i = 0; i < 5; i++) {
            if (i == 4) pilot_reset(state);
            printf("%d ", pilot_act(seen[i], state, action));
            printf("%f ", action[0]);
        }
        state[2] = NAN;
        printf("%d ", pilot_act(seen[0], state, action));
        printf("%f ", action[0]);""",
    )
    first, state = policy.predict([1.0, 2])
    second = policy.predict([-np.inf, 0], state)[0]
    assert printed[::2] == ["0", "1", "1", "0", "0", "1"]
    assert list(map(float, printed[1::2])) == pytest.approx([*[first[0]] * 3, second[0], *[first[0]] * 2], abs=1e-5)


def test_categories_counts_masks_and_agents_are_checked(tmp_path):
    seen = spaces.Dict(jobs=spaces.Sequence(box(1)), kind=spaces.Discrete(3, start=5))
    known = Spaces(seen, spaces.Discrete(2), "info", role=Role(("a", "b"), 2), max_entities=2).telling_apart("ab")
    policy, path = stir(Policy(Blueprint(PolicyConfig(hidden=(4,), picks=("jobs",)), known))), tmp_path / "p.c"
    export(policy, path)
    calls = ["2, &kind, legal, 1", "0, &kind, legal, 0", "3, &kind, legal, 0", "-1, &kind, legal, 0"]
    calls += ["2, &wrong, legal, 0", "2, &kind, none, 0", "2, &kind, legal, 2"]
    body = "float jobs[] = {1, 2}; int kind = 5, wrong = 8, action; unsigned char legal[] = {0, 1}, none[] = {0, 0};"
    body += "".join(f'printf("%d ", p_act(jobs, {call}, 0, &action));' for call in calls) + 'printf("%d", action);'
    assert output_of(path, body) == ["0", "0", "2", "2", "2", "3", "2", "1"]


def test_a_policy_that_samples_draws_anew_in_each_episode(tmp_path):
    policy, path = prepared(sampled(box(1), box(1), core="gru", core_size=2))[1], tmp_path / "p.c"
    policy.samples = True
    export(policy, path)
    body = "float x = 0, action, state[P_STATE_SIZE] = {0};"
    body += 'for (int i = 0; i < 9; i++) { p_reset(state); p_act(&x, state, &action); printf("%f ", action); }'
    assert len(set(output_of(path, body))) == 9


def test_any_key_and_any_file_name_stay_text(tmp_path):
    keys = ["a b", "a-b", "A_b", "*/ #error /*", "what??/", "line\n#error \\", "größe", "int", "\u202e"]
    actions = spaces.Dict(mask=spaces.Discrete(2), state=spaces.Discrete(2))
    known = Spaces(spaces.Dict({key: box(1) for key in keys}), actions, "info")
    path = tmp_path / '2nd "try".c'
    assert "int policy_2nd_try_act(" in export(stir(Policy(Blueprint(PolicyConfig(hidden=(4,)), known))), path)
    assert "observation['größe']" in path.with_suffix(".h").read_text("utf-8").replace('"', "'")
    compiles_cleanly(path)
    assert subprocess.run(["cc", "-ffast-math", "-fsyntax-only", path], capture_output=True).returncode


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (sampled(box(3), transforms=["stack=2"]), "--transforms"),
        (sampled(box(3), policy=Own), "--policy"),
        (sampled(image(16, 16, 3), encoder="resnet"), "resnet"),
        (structured.CASES["graph"], "read as graph"),
        (structured.CASES["text"], "order.* read as text"),
        (structured.CASES["one of"], "observation, which is read as"),
    ],
)
def test_what_has_no_c_is_refused_by_name(tmp_path, options, said):
    with pytest.raises(UsageError, match=said):
        export(prepared(options)[1], tmp_path / "policy.c")


def test_the_command_spares_a_users_header_and_works_without_a_compiler(tmp_path, capsys, monkeypatch):
    words = ["export", str(PPO), "--out", str(tmp_path / "policy.c")]
    (tmp_path / "policy.h").write_text("mine")
    assert main(words) == 2
    assert (tmp_path / "policy.h").read_text() == "mine"
    (tmp_path / "policy.h").unlink()
    assert main(words) == 0
    assert "are the same" in capsys.readouterr().out
    for compiler in ("no-such-compiler", "cc -c"):
        monkeypatch.setenv("CC", compiler)
        assert "not checked" in export(load_policy(PPO), tmp_path / "policy.c")
