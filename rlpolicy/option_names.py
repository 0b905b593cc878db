"""What Stable-Baselines3, RLlib and rsl_rl call our options, and the advice for an option that does not exist."""

from collections.abc import Collection

from rlpolicy.errors import nearest

# For each class, our options with their other names. An option with none is listed so that it is found when it is
# given to the wrong class. Where two options have one other name, the first that exists in the run is meant.
_ONLINE = {
    "env": "env_id env_name environment",
    "env_kwargs": "env_config",
    "num_envs": "n_envs num_envs_per_env_runner num_envs_per_worker",
    "num_workers": "num_env_runners num_rollout_workers",
    "vectorization": "vec_env_cls",
    "wrappers": "wrapper_class env_wrapper",
    "episode_metrics": "info_keywords",
    "worker_restarts": "restart_failed_env_runners",
    "restart_on": "restart_failed_sub_environments",
    "observation_keys": "",
    "curriculum": "",
}
_BATCH = "batch_size train_batch_size train_batch_size_per_learner"
OTHER_NAMES = {
    "policy": {
        "lr": "learning_rate actor_lr lr_schedule",
        "gamma": "discount discount_factor",
        "lambda_": "gae_lambda lam lambda",
        "grad_clip": "max_grad_norm",
        "clip_param": "clip_range",
        "vf_clip_param": "clip_range_vf use_clipped_value_loss",
        "vf_loss_coeff": "vf_coef vf_coeff value_loss_coef",
        "entropy_coeff": "ent_coef entropy_coef",
        "alpha": "ent_coef initial_alpha",
        "kl_stop": "target_kl",
        "lr_kl_target": "desired_kl",
        "normalize_advantages": "normalize_advantage",
        "normalize_observations": "normalize norm_obs obs_normalization empirical_normalization observation_filter",
        "normalize_rewards": "norm_reward",
        "hidden_sizes": "net_arch policy_kwargs fcnet_hiddens model_config hidden_dims actor_hidden_dims",
        "critic_hidden_sizes": "critic_hidden_dims",
        "actor_keys": "obs_groups",
        "activation": "activation_fn fcnet_activation",
        "log_std_init": "init_std init_noise_std",
        "encoder": "features_extractor_class",
        "frame_stack": "n_stack",
        "memory": "use_lstm rnn_type",
        "memory_size": "lstm_hidden_size lstm_cell_size rnn_hidden_dim",
        "use_prev_action": "lstm_use_prev_action",
        "use_prev_reward": "lstm_use_prev_reward",
        "exploration": "exploration_config exploration_fraction exploration_initial_eps exploration_final_eps "
        "action_noise epsilon",
        "target_update_every": "target_update_interval target_network_update_freq",
        "huber_delta": "td_error_loss_fn",
        "target_noise": "target_policy_noise",
        "quantiles": "n_quantiles",
        "drop_quantiles": "top_quantiles_to_drop_per_net",
        "conservative_weight": "min_q_weight",
        "action_samples": "num_actions",
        "mapping": "policy_mapping_fn",
    },
    "rollout": _ONLINE
    | {
        "rollout_steps": "n_steps rollout_fragment_length num_steps_per_env train_batch_size "
        "train_batch_size_per_learner",
        "minibatch_size": "batch_size sgd_minibatch_size num_mini_batches",
        "epochs": "n_epochs num_epochs num_sgd_iter num_learning_epochs",
    },
    "replay": _ONLINE
    | {
        "rollout_steps": "train_freq rollout_fragment_length",
        "minibatch_size": _BATCH,
        "n_step": "n_steps",
        "buffer_size": "capacity replay_buffer_config",
        "warmup_steps": "learning_starts num_steps_sampled_before_learning_starts",
        "updates_per_step": "gradient_steps training_intensity",
        "prioritized": "prioritized_replay",
        "burn_in": "burn_in_len",
        "hindsight": "replay_buffer_class n_sampled_goal",
        "save_buffer": "store_buffer_in_checkpoints",
    },
    "offline": {
        "path": "input_ input",
        "env": _ONLINE["env"],
        "minibatch_size": _BATCH,
        "schema": "input_read_schema",
        "action_units": "actions_in_input_normalized",
        "prelearner": "prelearner_class",
    },
    "trainer": {
        "total_steps": "total_timesteps n_timesteps timesteps_total",
        "max_epochs": "max_iterations num_learning_iterations",
        "default_root_dir": "tensorboard_log log_dir",
        "accelerator": "device",
        "devices": "num_gpus num_learners",
        "callbacks": "callback",
        "enable_progress_bar": "verbose progress_bar",
        "eval_every_steps": "eval_freq evaluation_interval",
        "eval_episodes": "n_eval_episodes evaluation_duration",
        "checkpoint_every_steps": "save_freq save_interval",
        "target_return": "reward_threshold",
    },
}
# Where copying the value would give another run than the user expects.
_CAVEATS = {
    "rollout_steps": ("train_batch_size train_batch_size_per_learner", "It counts the steps of one environment."),
    "minibatch_size": ("num_mini_batches", "It counts the rows of one minibatch."),
    "kl_stop": ("target_kl", "Stable-Baselines3 stops at 1.5 times its value, and this at the value itself."),
    "log_std_init": ("init_std init_noise_std", "It is the logarithm."),
    "target_update_every": ("target_update_interval target_network_update_freq", "It counts updates, not steps."),
    "updates_per_step": ("gradient_steps training_intensity", "It counts the updates for each environment step."),
    "eval_every_steps": ("eval_freq evaluation_interval", "It counts the steps of all environments together."),
    "checkpoint_every_steps": ("save_freq save_interval", "It counts the steps of all environments together."),
}
DATA_KINDS = ("rollout", "replay", "offline")


def our_names(name: str, owners: Collection[str]) -> list[tuple[str, str]]:
    """The options that `name` may stand for, each after its owner. `owners` are keys of `OTHER_NAMES`."""
    return [
        (owner, ours)
        for owner in owners
        for ours, others in OTHER_NAMES.get(owner, {}).items()
        if name in (ours, *others.split())
    ]


def caveat(name: str, ours: str) -> str:
    """A sentence, with a leading space, on how the value of `ours` differs from that of `name`; or nothing."""
    others, sentence = _CAVEATS.get(ours, ("", ""))
    return f" {sentence}" if name in others.split() else ""


def option_hint(name: str, known: Collection[str], owner: str, data_kind: str | None = None) -> str:
    """Sentences, with a leading space, that say what to write in Python in place of the argument `name`; or nothing.

    Args:
        name: What the user wrote.
        known: The arguments that the class takes.
        owner: The class's key in `OTHER_NAMES`.
        data_kind: The kind of DataModule that goes with it, if that is known.
    """
    if name == "seed":
        return " Call lightning.seed_everything(seed) first."
    others = [each for each in OTHER_NAMES if each != owner and (each not in DATA_KINDS or data_kind in (None, each))]
    for place, ours in our_names(name, [owner, *others]):
        if place == owner and ours in known:
            return f" Did you mean {ours!r}?{caveat(name, ours)}"
        if place != owner:
            data = f"rp.{place.title()}DataModule" if data_kind else "the DataModule"
            title = {"policy": "the policy", "trainer": "rp.Trainer"}.get(place, data)
            return f" Give {ours} to {title}.{caveat(name, ours)}"
    return f" Did you mean {close!r}?" if (close := nearest(name, known)) else ""
