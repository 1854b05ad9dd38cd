"""Other optimizers' option names. Where any key is allowed, these would be ignored in silence."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from shampoo_ref.algorithms.method import Method

_TYPO_SIMILARITY = 0.85

# Those of torch.optim, timm, Dion, the manual's peers and our other algorithms, by what to use.
# A name that a scheduler or a wrapper also reads, such as lr_scale or lookahead_k, is not here.
_NAMES = {
    "lr": """learning_rate adamw_lr adam_learning_rate adam_lr_ratio fallback_lr_scale
        lr_1d_factor""",
    "betas": """momentum dampening alpha rho beta b1 b2 beta1 beta2 beta3 adamw_betas adam_b1
        adam_b2 beta2_decay momentum_decay mu muon_beta2 betas_1d beta2_cap beta2_scale decay_rate
        decay_offset ef_decay adam_beta_1 adam_beta_2""",
    "eps": "epsilon matrix_eps matrix_epsilon eps_root adam_eps_root adamw_eps eps_scale scale_eps",
    "weight_decay": """wd adamw_wd adam_weight_decay weight_decay_type weight_decay_mask mask
        use_decoupled_weight_decay decoupled_weight_decay weight_decouple fixed_decay cautious_wd
        cautious_weight_decay corrected_weight_decay decoupled decoupled_decay no_prox unscaled_wd
        stochastic_weight_decay wd_ratio weight_decay_method weight_decay_to_ema""",
    "diagonal": """use_muon use_fallback skip_preconditioning_rank_lt precondition_1d optimize_1d
        exclude_layers exclude_embeddings min_dim_size_to_factor""",
    "iterations": "ns_steps num_ns_steps",
    "coefficients": "ns_coefficients ns_coeffs coefficient_type muon_a muon_b muon_c",
    "scale": """adjust_lr adjust_lr_fn use_adjusted_lr consistent_rms scale_mode rms_rate
        extra_scale_factor normalize_spatial""",
    "block_size": "max_preconditioner_dim split_sizes num_heads",
    "max_dim": """max_precond_dim max_precondition_dim skip_preconditioning_dim_size_gt
        no_preconditioning_for_layers_with_dim_gt max_size_triangular""",
    "merge": """merge_dims merge_small_dims_block_size shape_interpretation data_format
        best_effort_shape_interpretation muon_weight_dimension_numbers conv_mode flatten
        flatten_start_dim flatten_end_dim""",
    "refresh_every": """precondition_frequency preconditioning_compute_steps update_freq
        preconditioner_update_probability""",
    "start_step": "start_preconditioning_step",
    "graft": "grafting_config graft_type",
    "graft_eps": "diagonal_eps diagonal_epsilon",
    "exponents": "exponent_override inverse_exponent_override inv_root_override",
    "bias_correction": "use_bias_correction correct_bias",
    "factor_beta": "shampoo_beta",
    "solver": "eigh use_svd",
    "state_dtype": """mu_dtype precision tensordot_precision momentum_dtype precond_dtype
        storage_dtype q_dtype fp32_matmul_prec""",
    "delta": "initial_accumulator_value",
    "nesterov": "use_nesterov",
    "": """maximize amsgrad centered differentiable capturable p q graft_beta l1 l2_norm
        squared_l2 radius lower upper max_iterations d etas history_size lambd line_search_fn
        lr_decay max_eval max_iter step_sizes t0 tolerance_change tolerance_grad
        ns_method ns_reset_steps adaptive preconditioning normalize_gradient
        normalize_grads decoupled_learning_rate moving_average_for_momentum pre_conditioner_type
        precondtioner_type statistics_compute_steps preconditioner_config distributed_config
        iterate_averaging_config concurrency_config shampoo_pt2_compile_config
        shampoo_runtime_config use_pin_memory average_grad batch_axis_name compression_rank
        best_effort_memory_usage_reduction clip_by_scaled_gradient_norm frequent_directions
        decay_preconditioning_compute_steps end_preconditioning_compute_steps generate_fd_metrics
        generate_training_metrics inverse_failure_threshold lobpcg_max_iter num_devices_for_pjit
        lobpcg_topk_precondition preconditioner_partition_spec relative_matrix_epsilon
        reset_preconditioner reuse_preconditioner shard_optimizer_states
        statistics_partition_spec
        fraction oversample rank_fraction rank_multiple_of selection_scope
        algo always_adapt caution cautious clip_exp clip_threshold clipping_threshold gamma
        degenerated_to_sgd grad_averaging hessian_power lr_in_momentum mars_type max_grad_norm
        max_lr_snapshot memory_save_mode min_ndim_triangular momentum_into_precond_update
        precond_init_scale precond_lr rectify relative_step safety_factor scale_parameter
        schedule_decay trust_clip trust_coeff warmup_init beta_lip min_precond_lr
        alpha_warmup beta3_warmup ema_beta init_factor initial_d lower_bound_beta lr_lr mars
        mars_gamma palm precond_grad_accum precond_init_scale_power precond_init_scale_scale
        precond_update_power_iterations sam_step_size store_triu_as_line weight_lr_power""",
}
_OURS = {name: ours for ours, names in _NAMES.items() for name in (*names.split(), ours) if name}

# The values that ask for what is done anyway.
_OFF = """maximize amsgrad centered differentiable capturable fixed_decay nesterov diagonal
    bias_correction use_fallback caution cautious cautious_wd cautious_weight_decay
    corrected_weight_decay"""
_ON = "decoupled_weight_decay weight_decouple decoupled decoupled_decay"
_HONOURED = dict.fromkeys(_OFF.split(), False) | dict.fromkeys(_ON.split(), True)


def ignored(method_class: type[Method], settings: Mapping[Any, Any]) -> list[str]:
    """The settings that name an option of some optimizer, but would change nothing in this one."""
    return sorted(
        name
        for name in _OURS.keys() & settings.keys() - method_class.declarations().keys()
        if settings[name] is not None and settings[name] is not _HONOURED.get(name)
    )


def refuse_ignored(method_class: type[Method], settings: Mapping[Any, Any]) -> None:
    for name in ignored(method_class, settings):
        known = _OURS[name] in method_class.declarations()
        raise TypeError(
            f"{method_class.__name__} has no option {name!r}, so it would be ignored. "
            + (f"The nearest here is {_OURS[name]!r}" if known else "Leave it out")
        )


def refuse_typos(method_class: type[Method], names: Iterable[Any]) -> None:
    known = method_class.declarations()
    for name in set(names) - known.keys():
        near = difflib.get_close_matches(str(name), known, n=1, cutoff=_TYPO_SIMILARITY)
        if near:
            raise TypeError(
                f"{method_class.__name__} has no option {name!r}. Did you mean {near[0]!r}?"
            )
