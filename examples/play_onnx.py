"""Plays an exported policy. It needs gymnasium and onnxruntime, and neither torch nor actorlearner.

actorlearner export runs/a --out policy.onnx
python examples/play_onnx.py policy.onnx CartPole-v1
"""

import argparse

import gymnasium as gym
import numpy as np
import onnxruntime


def flattened(space, value, name="observation"):
    """Yields the parts of a Dict or Tuple, which are inputs of their own, such as observation.camera."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key in sorted(space.keys(), key=str) if isinstance(space, gym.spaces.Dict) else range(len(space)):
            yield from flattened(space[key], value[key], f"{name}.{key}")
    else:
        yield name, (space, value)


def padded(space, entities, shape):
    """Returns a Sequence as a row for each entity, which holds its features and a 1, and then rows of zeros."""
    rows = np.zeros(shape)
    entities = gym.vector.utils.iterate(space.stacked_feature_space, entities) if space.stack else entities
    for index, entity in enumerate(entities):
        parts = [part for _, part in flattened(space.feature_space, entity) if not isinstance(part[1], str)]
        rows[index] = np.concatenate([*(gym.spaces.flatten(*part) for part in parts), [1]])
    return rows


def nested(space, outputs, name="action"):
    if isinstance(space, gym.spaces.Dict):
        return {key: nested(part, outputs, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nested(part, outputs, f"{name}.{index}") for index, part in enumerate(space))
    return outputs[name][0]


def mask_of(env, observation, info):
    for place in (observation, info):
        if isinstance(place, dict) and "action_mask" in place:
            return place["action_mask"]
    return env.get_wrapper_attr("action_masks")()


def batch_of_one(space, value, wanted):
    if isinstance(space, gym.spaces.Sequence):
        value = padded(space, value, wanted.shape[1:])
    dtype = {"tensor(float)": "float32", "tensor(double)": "float64"}.get(wanted.type, wanted.type[7:-1])
    return np.asarray(value, dtype).reshape(1, *wanted.shape[1:])


def play(session, env, seed):
    """One episode's return."""
    inputs, names = {each.name: each for each in session.get_inputs()}, [each.name for each in session.get_outputs()]
    state = np.zeros(inputs["state"].shape[1]) if "state" in inputs else None
    (observation, info), total, over = env.reset(seed=seed), 0.0, False
    while not over:
        given = dict(flattened(env.observation_space, observation), state=(None, state))
        if "action_mask" in inputs:
            given["action_mask"] = None, mask_of(env, observation, info)
        feed = {name: batch_of_one(*given[name], wanted) for name, wanted in inputs.items()}
        outputs = dict(zip(names, session.run(names, feed), strict=True))
        observation, reward, terminated, truncated, info = env.step(nested(env.action_space, outputs))
        state, total, over = outputs.get("next_state"), total + float(reward), terminated or truncated
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="What `actorlearner export` wrote.")
    parser.add_argument("env", help="A Gymnasium id, or module:EnvId.")
    parser.add_argument("--episodes", type=int, default=3)
    arguments = parser.parse_args()
    session = onnxruntime.InferenceSession(arguments.file)
    with gym.make(arguments.env) as env:
        for episode in range(arguments.episodes):
            print(f"episode {episode}: return {play(session, env, seed=episode):g}")
