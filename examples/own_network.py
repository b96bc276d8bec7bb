"""Your own network: any torch module that turns observations into features.

python examples/own_network.py
actorlearner train cartpole --encoder examples/own_network.py:Gated --policy-kwargs width=32
"""

from torch import nn


class Gated(nn.Module):
    def __init__(self, observation_space, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 2 * width), nn.GLU(), nn.LayerNorm(width))

    def forward(self, observations):
        return self.layers(observations)


if __name__ == "__main__":
    import actorlearner

    result = actorlearner.train("cartpole", encoder=Gated, stop_at_return=200)
    policy = actorlearner.load_policy(result, encoder=Gated)  # a class in a script has no import path
    print(f"when the pole leans right it pushes {'right' if policy.predict([0, 0, 0.1, 0.5])[0] else 'left'}")
