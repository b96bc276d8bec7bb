"""Says what Stable-Baselines3's settings are called here."""

import re

from actorlearner.config.option import Spelling

POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy", "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")
NO_POLICY = "{} is not needed: the network follows from the env's spaces. Drop it, and see hidden, encoder and core."
# Our options stand in braces.
_OURS = {
    "total_timesteps": "{steps}",
    "n_timesteps": "{steps}",
    "n_envs": "{envs_per_actor}, for each of {actors}",
    "n_steps": "{rollout_length}, or {n_step} for the targets of DQN and SAC",
    "batch_size": "{minibatch_size}",
    "n_epochs": "{epochs}",
    "learning_rate": "{lr}, with {lr_schedule}",
    "gae_lambda": "{lam}",
    "ent_coef": "{entropy_coef}, or {initial_temperature} for SAC",
    "vf_coef": "{value_coef}",
    "clip_range": "{clip}",
    "clip_range_vf": "{value_clip}",
    "normalize_advantage": "{normalise_advantages}",
    "use_rms_prop": "{optimiser} rmsprop",
    "rms_prop_eps": "{optimiser_eps}",
    "buffer_size": "{replay_size}",
    "learning_starts": "{replay_start}",
    "train_freq": "{updates_per_step}, which is gradient_steps / (train_freq * n_envs)",
    "gradient_steps": "{updates_per_step}, which is gradient_steps / (train_freq * n_envs)",
    "target_update_interval": "{target_period}, which counts updates and not env steps",
    "exploration_fraction": "{epsilon_fraction}",
    "exploration_initial_eps": "{epsilon_start}",
    "exploration_final_eps": "{epsilon_end}",
    "net_arch": "{hidden}",
    "activation_fn": "{activation}",
    "ortho_init": "{orthogonal_init}",
    "log_std_init": "{log_std_init}",
    "features_extractor_class": "{encoder}",
    "features_extractor_kwargs": "{policy_kwargs}, with your own {encoder}",
    "share_features_extractor": "the opposite of {separate_critic}",
    "optimizer_class": "{optimiser}",
    "optimizer_kwargs": "{optimiser_kwargs}",
    "lstm_hidden_size": "{core_size}, with {core} lstm",
    "n_lstm_layers": "{core_layers}, with {core} lstm",
    "normalize": "{normalise_observations} and {normalise_rewards}, which are on by default",
    "norm_obs": "{normalise_observations}",
    "norm_reward": "{normalise_rewards}",
    "frame_stack": "{transforms} stack=N",
    "wrapper_class": "{wrappers}",
    "env_wrapper": "{wrappers}",
    "vec_env_cls": "{env_backend}",
    "callback": "callbacks, an argument of actorlearner.train",
    "log_interval": "{report_steps} or {report_seconds}",
    "stats_window_size": "{episode_window}",
    "tensorboard_log": "{run_dir}, which always has TensorBoard's files",
    "tb_log_name": "{run_dir}",
    "verbose": "the opposite of {quiet}",
    "progress_bar": "the opposite of {quiet}",
    "reset_num_timesteps": "{warm_start} for a new count, or {resume_if_exists} to go on",
    "save_freq": "{checkpoint_epoch}",
    "eval_freq": "{eval_every}",
    "n_eval_episodes": "{eval_episodes}",
    "reward_threshold": "{stop_at_return}",
}
_ABSENT = ("use_sde", "sde_sample_freq", "action_noise", "replay_buffer_class", "optimize_memory_usage")


def hint(name: str, spell: Spelling) -> str:
    """Returns a sentence that gives our name for one of theirs, or an empty string."""
    if name in _ABSENT:
        return " That is Stable-Baselines3's, and has no counterpart here."
    if name not in _OURS:
        return ""
    ours = re.sub(r"\{(\w+)\}", lambda found: spell(found[1]), _OURS[name])
    return f" That is Stable-Baselines3's name; here it is {ours}."
