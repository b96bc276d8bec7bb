"""Forwards every report to another tracker. None of the three needs an account or a network.

python examples/tracker.py
pip install mlflow && python examples/tracker.py --to mlflow
pip install wandb && python examples/tracker.py --to wandb

MLflow writes under the current folder unless MLFLOW_TRACKING_URI is set. W&B does unless WANDB_MODE is online.
"""

import argparse
import os
from contextlib import contextmanager

import actorlearner


@contextmanager
def to_console(options):
    yield lambda report: print(f"step {report['env_steps']:,.0f}: return {report.get('episode/return', 'not yet')}")


@contextmanager
def to_mlflow(options):
    import mlflow

    with mlflow.start_run():
        mlflow.log_params(options)
        yield lambda report: mlflow.log_metrics(report, step=int(report["env_steps"]))


@contextmanager
def to_wandb(options):
    import wandb

    with wandb.init(project="actorlearner", config=options, mode=os.environ.get("WANDB_MODE", "offline")) as run:
        yield lambda report: run.log(report, step=int(report["env_steps"]))


TRACKERS = {"console": to_console, "mlflow": to_mlflow, "wandb": to_wandb}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", choices=TRACKERS, default="console")
    parser.add_argument("--steps", type=int, default=500_000)
    args = parser.parse_args()

    options = {"env": "CartPole-v1", "steps": args.steps, "seed": 0}
    with TRACKERS[args.to](options) as forward:
        result = actorlearner.train(**options, callbacks=[forward], report_seconds=0.5, quiet=True)
    print(f"saved in {result.run_dir}")
