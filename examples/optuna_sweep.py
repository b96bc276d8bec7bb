"""Searches for a learning rate and an entropy weight with Optuna, and stops the trials that fall behind.

pip install optuna
python examples/optuna_sweep.py --trials 20
"""

import argparse

import optuna

import actorlearner

STAGES = 10


def objective(trial: optuna.Trial, steps: int) -> float:
    judged = set()

    def keep_going(report: dict[str, float]) -> bool:
        # Reports come by the clock, and the pruner compares trials at equal steps.
        stage = int(STAGES * report["env_steps"] // steps)
        if "episode/return" not in report or stage in judged:
            return True
        judged.add(stage)
        trial.report(report["episode/return"], stage)
        return not trial.should_prune()

    result = actorlearner.train(
        env="CartPole-v1",
        steps=steps,
        lr=trial.suggest_float("lr", 1e-5, 1e-2, log=True),
        entropy_coef=trial.suggest_float("entropy_coef", 1e-4, 1e-1, log=True),
        actors=0,
        report_seconds=0.02,  # these runs are very short
        quiet=True,
        callbacks=[keep_going],
    )
    trial.set_user_attr("run_dir", str(result.run_dir))
    if result.stop_reason == "callback":
        raise optuna.TrialPruned
    return result.mean_return_100


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100_000, help="of each trial")
    args = parser.parse_args()

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(lambda trial: objective(trial, args.steps), n_trials=args.trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {args.trials} trials were pruned")
    print(f"best: return {study.best_value:.0f} with {study.best_params}, in {study.best_trial.user_attrs['run_dir']}")
