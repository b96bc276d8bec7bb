"""Declares the options that every run has, by the part that reads them. Users see one flat set of names.

A section's `shared` has the facts that hold for all its options, unless one says otherwise.
An algorithm's file declares its own options, and the defaults that it changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, TypeVar

from actorlearner.config.option import SCORING, Option, Reference, option
from actorlearner.config.option import flag as flag
from actorlearner.config.scenarios import Scenarios

Section = TypeVar("Section")


@dataclass(frozen=True)
class EnvConfig:
    """Environment"""

    shared = {"for_actors": True}

    env: Reference | None = option(
        None, "A Gymnasium id, module:EnvId, module:callable or path/file.py:callable.", common=True
    )
    env_backend: Literal["auto", "sync", "native", "process", "envpool", "tensor"] = option(
        "auto", "How envs are stepped. auto takes the env's own vector form, or else sync. tensor is for torch envs."
    )
    env_kwargs: dict[str, object] = option(
        {}, "Keyword arguments for the env. {env:NAME} in one reads that variable.", common=True, keywords_for=("env",)
    )
    wrappers: tuple[Reference, ...] = option(
        (), "Wrappers by import path, innermost first.", common=True, keywords_for=(), task=True
    )
    env_workers: int | None = option(
        None, "Processes of each actor with the process back end; none: one an env.", least=1
    )
    env_threads: int = option(1, "Threads of each ALE or EnvPool batch.", least=1)
    sticky_actions: float = option(
        0.0, "Atari: the chance that a frame repeats the last action.", least=0, most=1, task=True, needs="an ALE env"
    )
    max_entities: int = option(32, "The most entities of a Sequence, or nodes of a Graph, in training.", least=1)
    max_edges: int | None = option(
        None,
        "The most edges of a Graph in training; none: 8 for each of --max-entities.",
        least=1,
        fixed_by_buffer=True,
    )
    ignore_keys: tuple[str, ...] = option(
        (), "Observation keys that are neither stored nor read.", fixed=True, inherited=True, with_tensor_envs=False
    )
    terminal_on_life_loss: bool = option(
        False, "Learn as if a drop in info['lives'] ended the episode.", with_tensor_envs=False, with_games=False
    )
    duration_key: str | None = option(
        None,
        "A step lasts info[KEY] units of time, and --gamma is for one unit.",
        fixed=True,
        with_tensor_envs=False,
        with_games=False,
    )

    @property
    def room(self) -> dict[str, Any]:
        """Returns the options that say what is stored of an observation, as `Spaces` takes them."""
        return {"max_entities": self.max_entities, "max_edges": self.max_edges, "ignore_keys": self.ignore_keys}


@dataclass(frozen=True)
class GameConfig:
    """Several agents"""

    shared = {"for_actors": True}

    tuple_agents: bool = option(
        False, "The Gymnasium env's spaces are Tuples with an entry for each agent.", fixed=True
    )
    policy_map: tuple[str, ...] = option(
        (),
        "shared, separate, or PATTERN=NAME for each group. Default: one policy for agents with equal spaces.",
        fixed=True,
        inherited=True,
    )
    agent_ids: Literal["auto", "on", "off"] = option(
        "auto", "Tell a shared policy which agent it plays. auto: not in duels in turn, nor in crowds.", fixed=True
    )
    max_agents: int | None = option(
        None,
        "The most agents of one policy that are alive at once in an env; none: all that it lists.",
        least=1,
        fixed_by_buffer=True,
    )
    central_critic: bool = option(
        False, "The critic also sees the env's state(), or else all agents' observations.", fixed=True, inherited=True
    )
    self_play: bool = option(False, "One policy plays against itself and a league of its past selves.", task=True)
    opponents: tuple[Reference, ...] = option(
        (), "Fixed opponents: random, a run folder, or a function.", path=True, task=True
    )
    league_size: int = option(
        16, "The most past selves in the league. The easiest leaves first.", least=1, needs="--self-play"
    )
    league_every: int | None = option(None, "Env steps between past selves; none: a fiftieth of the run.", least=1)
    league_share: float = option(
        0.5,
        "The share of self-play's matches that are against past selves and --opponents.",
        above=0,
        most=1,
        needs="--self-play",
    )

    @property
    def has_opponents(self) -> bool:
        return self.self_play or bool(self.opponents)


@dataclass(frozen=True)
class ActorConfig:
    """Actors and pacing"""

    actors: int = option(
        1,
        "Local actor processes of each learner; 0 steps inline. Default: from the CPUs.",
        least=0,
        most=4096,
        common=True,
    )
    envs_per_actor: int = option(64, "Envs that each actor steps as one batch.", least=1)
    rollout_length: int = option(16, "Steps of each env in one rollout.", least=1)
    batch_rollouts: int = option(
        1, "Rollouts in a batch. With a fixed lag: one from each actor by default.", least=1, with_tensor_envs=False
    )
    queue_size: int = option(1, "Batches that may wait for the learner.", least=1)
    credits: int = option(2, "Rollouts that an actor may have under way when the lag is free.", least=1)
    lag: Literal["free", 0, 1] = option("free", "0 is synchronous and 1 is pipelined; both are reproducible.")
    max_lag: int | None = option(
        None, "With a free lag, drop a rollout more batches old than this; none: 64, or more for many actors.", least=0
    )
    publish_every: int = option(1, "Batches learned from between pushes of new weights.", least=1)
    stagger: bool = option(
        False, "Cut one early episode of each env short, if the envs would stay in step.", with_tensor_envs=False
    )
    held_noise_steps: int = option(
        0,
        "For so many env steps, explore with noise that lasts several steps.",
        least=0,
        needs="--inference actor",
        with_tensor_envs=False,
    )
    double_buffer: bool = option(
        False,
        "Step half of an actor's envs while the policy acts on the other half.",
        with_tensor_envs=False,
        with_games=False,
    )
    inference: Literal["actor", "central"] = option(
        "actor", "Where actions are chosen: in each actor, or for all of them in batches on the learner's device."
    )
    inference_batch: int = option(
        512, "Central inference: the most observations in a batch.", least=1, needs="--inference central"
    )
    inference_wait_seconds: float = option(
        0.002,
        "Central inference: the longest that an observation waits for its batch to fill.",
        least=0,
        most=1,
        needs="--inference central",
    )
    actor_device: str = option("cpu", "Where actor processes run the policy.", needs="--inference actor")
    actor_threads: int = option(1, "Torch and BLAS threads of each actor process.", least=1)
    actor_timeout: float = option(
        120.0, "Seconds without an env step after which an actor counts as stuck.", above=0, incidental=True
    )
    max_restarts: int = option(
        4, "Quick failures in a row for which a local actor is still restarted.", least=0, incidental=True
    )


@dataclass(frozen=True)
class PolicyConfig:
    """Policy"""

    shared = {"fixed": True, "inherited": True}  # a policy's weights fit only the options that they were made with

    hidden: tuple[int, ...] = option((64, 64), "Widths of the MLP.", least=1, common=True)
    activation: Literal["tanh", "relu", "elu", "gelu", "silu", "leaky_relu"] = option("tanh", "Activation function.")
    encoder: Reference = option(
        "auto", "For images: auto, nature, grid, resnet or mlp. Or your own, for all of the observation."
    )
    encoders: dict[str, Reference] = option({}, "An encoder, ours or yours, for single observation keys.")
    policy: Reference | None = option(None, "Your own network, in place of the encoders, core and output layer.")
    policy_kwargs: dict[str, object] = option(
        {},
        "Keyword arguments for your own network or encoder.",
        keywords_for=("policy", "encoder", "encoders"),
        needs="a network of your own",
    )
    core: Literal["none", "lstm", "gru"] = option("none", "Recurrent core.", common=True)
    core_size: int = option(128, "Width of the recurrent core.", least=1, needs="--core")
    core_layers: int = option(1, "Layers of the recurrent core.", least=1, needs="--core")
    core_sees: tuple[Literal["action", "reward"], ...] = option(
        (),
        "What a core is shown of the last step beside the observation: action, reward or both.",
        with_tensor_envs=False,
        with_games=False,
    )
    separate_critic: bool = option(False, "Give the value function its own encoders and core.")
    critic_only: tuple[str, ...] = option(
        (), "Observation keys that only the critic sees; predict and exports do without them."
    )
    orthogonal_init: bool = option(True, "Initialise the built-in layers orthogonally.")
    log_std_init: float = option(0.0, "Initial log standard deviation of continuous actions, whose range is -1 to 1.")
    distribution: Reference = option(
        "auto", "Your own action distribution. auto is the algorithm's: usually categorical choices and a Gaussian."
    )
    normalise_observations: bool = option(True, "Centre and scale observations by running statistics.")
    observation_kinds: dict[str, str] = option(
        {}, "Take an observation key for an image, a table, a set or raw values, whatever its space suggests."
    )
    picks: tuple[str, ...] = option(
        (), "KEY, or PART=KEY: the action, or that part of it, is the index of an entity or a node at this key."
    )
    transforms: tuple[Reference, ...] = option(
        (), "In order: grey, resize=HxW, crop=TOP,LEFT,H,W, stack=N or your own."
    )
    frozen_encoder: Reference | None = option(
        None, "A run folder or a pretrained module that turns images into features.", path=True
    )


@dataclass(frozen=True)
class AlgorithmConfig:
    """Algorithm"""

    algo: Reference = option(
        "auto",
        "A built-in algorithm's name, or your own class. auto goes by the env and --steps.",
        common=True,
        fixed=True,
    )
    algo_kwargs: dict[str, object] = option({}, "Keyword arguments for your own algorithm.", keywords_for=("algo",))
    gamma: float | None = option(0.99, "Discount; none: from 0.99 to 0.999, by the episodes' length.", least=0, most=1)
    minibatch_size: int | None = option(None, "Most steps in a gradient step; none: the whole batch.", least=1)
    reward_min: float | None = option(None, "Clip rewards from below, for learning only.")
    reward_max: float | None = option(None, "Clip rewards from above, for learning only.")
    reward_scale: float = option(
        1.0, "Multiply rewards by this, after clipping and normalising.", above=0, inherited=True
    )
    novelty: float = option(
        0.0, "Size of an early bonus for rare observations, in typical rewards.", least=0, with_tensor_envs=False
    )
    normalise_rewards: bool = option(
        True, "Divide rewards by the running deviation of the discounted return.", inherited=True
    )


@dataclass(frozen=True)
class GuidanceConfig:
    """Limits and teachers"""

    shared = {"with_tensor_envs": False, "with_games": False}

    limit: dict[str, float] = option(
        {},
        "Keep the mean over episodes of the sum of info[KEY] at or below the value.",
        common=True,
        task=True,
        fixed_by_buffer=True,
    )
    demos: str | None = option(None, "Start from the episodes of this Minari dataset.", path=True, common=True)
    teacher: Reference | None = option(
        None, "Start from a function of an observation, or a run, and ask it on the way.", path=True, for_actors=True
    )


@dataclass(frozen=True)
class OptimiserConfig:
    """Optimiser"""

    optimiser: Reference = option(
        "adam", "adam, adamw, rmsprop, another class of torch.optim, or an import path.", fixed=True
    )
    optimiser_kwargs: dict[str, object] = option(
        {}, "Keyword arguments for the optimiser, as in momentum=0.9.", keywords_for=("optimiser",)
    )
    weight_decay: float | None = option(
        None, "Weight decay; none: the optimiser's own, which is 0.01 for adamw.", least=0
    )
    lr: float = option(2e-3, "Learning rate.", least=0)
    lr_schedule: Literal["linear", "cosine", "constant"] = option(
        "linear", "How the rate falls to zero at the run's end."
    )
    optimiser_eps: float = option(1e-5, "The optimiser's epsilon, for a loss that is a mean over steps.", above=0)
    adam_beta2: float = option(
        0.999, "For an optimiser with betas: the decay of the squared gradients' mean.", least=0, most=0.99999
    )
    max_grad_norm: float | None = option(1.0, "Clip the gradient to this norm.", above=0)
    max_bad_updates: int = option(10, "Non-finite gradient steps in a row that end the run.", least=1)


@dataclass(frozen=True)
class ReplayConfig:
    """Replay"""

    replay_size: int = option(100_000, "Transitions that the replay buffer holds.", least=1, fixed_by_buffer=True)
    replay_start: int = option(2_000, "Transitions to gather before the first update.", least=1)
    updates_per_step: float = option(
        1 / 16, "Updates for each env step: 4 for each step of 64 envs is 0.0625.", above=0
    )
    n_step: int = option(3, "Rewards in a target before it bootstraps.", least=1)
    burn_in: int = option(
        8, "Steps that a recurrent core runs from a stored state before those that it learns.", least=0, needs="--core"
    )
    prioritised: bool = option(False, "Sample by the size of the last error.")
    priority_alpha: float = option(0.6, "Exponent of the priorities.", least=0, most=1)
    priority_beta: float = option(0.4, "Exponent of the importance weights; it rises to 1 by the end.", least=0, most=1)
    save_replay: bool = option(False, "Keep the replay buffer in checkpoints.", incidental=True, in_trials=False)
    hindsight: bool = option(
        False,
        "For goal envs: also learn as if goals that were achieved had been desired.",
        fixed_by_buffer=True,
        with_tensor_envs=False,
        with_games=False,
    )
    hindsight_share: float = option(
        0.8, "The share of sampled steps that get such a goal.", above=0, most=1, needs="--hindsight"
    )
    hindsight_info: tuple[str, ...] = option(
        (), "Keys of the step's info that compute_reward reads.", fixed_by_buffer=True, needs="--hindsight"
    )
    compute_reward: Reference | None = option(
        None, "A function to use in place of the env's compute_reward.", needs="--hindsight"
    )


@dataclass(frozen=True)
class ComputeConfig:
    """Hardware"""

    device: str = option("auto", "The learner's device: cpu, cuda or mps. auto takes the fastest.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "Of the network's hidden layers.")
    threads: int = option(1, "Torch threads of the learner. Default: from the CPUs that actors leave.", least=1)
    fast: bool = option(True, "Use the fast paths. --no-fast runs plain torch everywhere.")
    compile: bool = option(False, "Run the learner's network through torch.compile.", needs="--fast")
    tf32: bool = option(True, "CUDA: let the learner's fp32 products and convolutions use TensorFloat-32.")
    cuda_graphs: bool = option(
        False, "CUDA: replay the learner's forward and backward passes as graphs.", needs="--fast"
    )
    cudnn_autotune: bool = option(True, "Let cuDNN time its convolutions and keep the fastest.")
    deterministic: bool = option(False, "Use only torch's deterministic GPU kernels.")


@dataclass(frozen=True)
class ClusterConfig:
    """Several learners and machines"""

    bind: str | None = option(
        None, "Where actors connect: tcp://HOST:PORT or ipc://PATH.", incidental=True, in_trials=False
    )
    key: str | None = option(
        None,
        "The learner.key file from `keygen`. Only holders of its actor.key get in.",
        path=True,
        incidental=True,
        in_trials=False,
    )
    insecure: bool = option(False, "Allow binding beyond loopback without a key.", incidental=True)
    compress: Literal["auto", "on", "off"] = option("auto", "Compress image rollouts; auto does over TCP.")
    learners: int = option(1, "Learner ranks.", least=1)
    launcher: Literal["local", "slurm", "ray"] = option(
        "local", "What starts the learners and their actors.", in_trials=False
    )
    sbatch: dict[str, object] = option(
        {}, "SLURM: sbatch's long options, as in partition=gpu time=4:00:00.", keywords_for=(), incidental=True
    )
    print_script: bool = option(
        False, "SLURM: print the batch script, and submit nothing.", incidental=True, in_trials=False
    )
    rank_data: Literal["own", "split", "shared"] = option(
        "own",
        "Each rank has its own actors, or rank 0 splits or shares the data of its actors.",
        with_tensor_envs=False,
    )
    cutoff_share: float = option(1.0, "DD-PPO: cut a rollout short once this share of ranks is done.", above=0, most=1)
    rank_timeout: float = option(
        60.0, "Seconds that a rank waits for one that makes no progress.", above=0, incidental=True
    )


@dataclass(frozen=True)
class RunConfig:
    """Run"""

    shared = {"incidental": True, "in_trials": False}

    steps: int = option(
        1_000_000,
        "Stop after this many env steps. Schedules span it, or --max-seconds if that comes first.",
        incidental=False,
        least=1,
        common=True,
    )
    max_seconds: float | None = option(None, "Stop after this many seconds of training.", above=0, common=True)
    stop_at_return: float | None = option(
        None, "Stop once a full window of episodes has this mean return.", common=True
    )
    episode_window: int = option(100, "Episodes in the running mean return.", least=1)
    seed: int = option(0, "Seeds the weights, the envs and all sampling.", least=0, most=2**63 - 1, common=True)
    seeds: int | None = option(None, "Make so many runs, from --seed on, and sum them up.", least=1, common=True)
    run_dir: str | None = option(None, "The run folder. Default: a new one under runs/.", incidental=False, common=True)
    resume_if_exists: bool = option(False, "Go on with the run in --run-dir if there is one.")
    warm_start: str | None = option(
        None,
        "Start from this run or checkpoint: its network, weights and statistics.",
        incidental=False,
        in_trials=True,
        common=True,
        path=True,
        fixed=True,
    )
    report_seconds: float | None = option(
        None, "Seconds between reports; none: 0.05 at first, growing to 2.", above=0, needs="--report-steps none"
    )
    report_steps: int | None = option(None, "Report, and call callbacks, by env steps in place of seconds.", least=1)
    histogram_seconds: float = option(60.0, "Seconds between histograms of the parameters.", above=0)
    checkpoint_seconds: float = option(120.0, "Seconds between checkpoints.", above=0)
    keep_checkpoints: int = option(3, "Newest checkpoints to keep, beside the best.", least=1)
    checkpoint_epoch: int | None = option(None, "Also keep a checkpoint for each span of this many steps.", least=1)
    profile: bool = option(False, "Profile the learner, the queuer and each local actor.", one_start=True)
    profile_start: int = option(
        0, "Profile from this update of the present start on. It implies --profile.", least=0, one_start=True
    )
    profile_updates: int | None = option(
        None, "Profile only so many updates. It implies --profile.", least=1, one_start=True
    )
    profile_torch: bool = option(
        False, "Add a torch.profiler trace of the learner: by default of 20 updates.", one_start=True
    )
    quiet: bool = option(False, "Print warnings only.")

    @property
    def profiled(self) -> bool:
        return bool(self.profile or self.profile_start or self.profile_updates or self.profile_torch)


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation"""

    shared = {"incidental": True, "in_trials": False}

    eval_every: int | None = option(None, "Score the policy in another process every so many env steps.", least=1)
    eval_env: Reference | None = option(
        None, "The env of evaluations and of the final test; none: --env.", needs=SCORING
    )
    eval_env_kwargs: dict[str, object] = option(
        {},
        "Its keyword arguments. Without --eval-env they update --env-kwargs.",
        keywords_for=("eval_env",),
        needs=SCORING,
    )
    eval_episodes: int = option(10, "Episodes of each evaluation.", least=1, needs="--eval-every")
    eval_scenarios: Scenarios = option(
        Scenarios(), "Choose the best policy on these seeds and options of reset: a JSON or TOML file."
    )
    eval_envs: int = option(8, "Envs that an evaluation or the test steps at once.", least=1, needs=SCORING)
    eval_stochastic: bool = option(
        False, "Sample actions in evaluations and the test, as training does.", needs="--eval-every or --test-episodes"
    )
    eval_max_episode_steps: int = option(30_000, "Cut off an episode that has not ended by then.", least=1)
    eval_video: bool = option(
        False, "Put a video of each evaluation and of the test in TensorBoard.", needs="--eval-every or --test-episodes"
    )
    test_episodes: int | None = option(
        None,
        "Episodes of the final test; none: --eval-episodes with --eval-every. 0 also skips the play-off.",
        least=0,
    )
    test_scenarios: Scenarios = option(Scenarios(), "Hold the final test on these scenarios.")

    @property
    def tested_episodes(self) -> int:
        if self.test_scenarios:
            return len(self.test_scenarios)
        return self.test_episodes if self.test_episodes is not None else self.eval_episodes * bool(self.eval_every)

    @property
    def wanted(self) -> bool:
        return bool(self.eval_every or self.test_episodes or self.test_scenarios)


@dataclass(frozen=True)
class Config:
    env: EnvConfig
    game: GameConfig
    actor: ActorConfig
    policy: PolicyConfig
    algorithm: AlgorithmConfig
    guidance: GuidanceConfig
    optimiser: OptimiserConfig
    replay: ReplayConfig
    compute: ComputeConfig
    cluster: ClusterConfig
    run: RunConfig
    evaluation: EvalConfig
    algorithm_options: Mapping[str, object]  # those that the algorithm declares

    @classmethod
    def of(cls, options: Mapping[str, object]) -> Self:
        """Groups flat options that have been parsed. The rest take their defaults."""
        others = {name: value for name, value in options.items() if name not in OPTIONS}
        return cls(*(section(kind, options) for kind in SECTIONS), others)  # type: ignore[call-arg]

    @property
    def batch_steps(self) -> int:
        """Returns the env steps that all ranks together learn from in one update."""
        ranks = self.cluster.learners if self.cluster.rank_data == "own" else 1
        return self.actor.rollout_length * self.actor.envs_per_actor * self.actor.batch_rollouts * ranks

    def for_evaluation(self) -> Self:
        """Returns the config with the env of evaluations in place of that of training."""
        env = self.evaluation.eval_env
        kwargs = self.evaluation.eval_env_kwargs
        if env is None:
            env = self.env.env
            kwargs = self.env.env_kwargs | kwargs
        return replace(self, env=replace(self.env, env=env, env_kwargs=kwargs))

    def options(self) -> dict[str, Any]:
        *sections, others = vars(self).values()
        return {name: value for part in sections for name, value in vars(part).items()} | others


SECTIONS: list[Any] = [part.type for part in fields(Config)[:-1]]
OPTIONS: dict[str, Option] = {
    entry.name: Option(name=entry.name, type=entry.type, **getattr(kind, "shared", {}) | dict(entry.metadata))
    for kind in SECTIONS
    for entry in fields(kind)
}


def names_where(holds: Callable[[Option], object], table: Mapping[str, Option] = OPTIONS) -> list[str]:
    """Lists the options of whose declarations something is true."""
    return [name for name, entry in table.items() if holds(entry)]


def options_of(kind: type) -> dict[str, Option]:
    """Returns the declarations of a section's options."""
    return {entry.name: OPTIONS[entry.name] for entry in fields(kind)}


def section(kind: type[Section], options: Mapping[str, object]) -> Section:
    return kind(**{name: options[name] for name in options_of(kind) if name in options})


def starts_trained(options: Mapping[str, object]) -> bool:
    """Says whether a run's first policy knows something already, and so is not to be scattered."""
    return any(options.get(name) for name in ("warm_start", "demos", "teacher"))


POLICY_REFERENCES = names_where(lambda each: each.names_code, options_of(PolicyConfig))
KEYWORD_OPTIONS = names_where(lambda each: each.keywords_for is not None)
