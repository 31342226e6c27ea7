"""The primitives of JAX that are known to compute in the dtype of their operands.

We trust only these to compute in float64 when they are given float64. Any other primitive is
treated as an opaque operation, which keeps the dtype it was traced with. So a primitive that a
later JAX adds can make a check less sensitive, but cannot cause a false verdict.

Some are left out on purpose. `scaled_dot`, `dot_general_ext` and Pallas's `reciprocal` may narrow
their operands when they are lowered. Bit casts and rejection samplers mean something else in
another dtype. Callbacks, kernels and vendors' calls run code that we cannot see.
"""

import sys
from functools import cache

from jax.extend import core

# Each of these runs the first jaxpr among its parameters, once, on its operands.
CALLS = frozenset(
    """
    jit call closed_call core_call eval_jaxpr remat2 checkpoint remat_opt shard_map composite
    custom_jvp_call custom_vjp_call custom_vmap_call custom_dce_call linear_call compute_on
    xla_metadata_call fused_call scheduling_group
    """.split()
)

# These hold jaxprs too, but are not plain calls. We widen the jaxprs and bind the primitive again.
HOLDERS = frozenset(
    """
    scan while cond custom_linear_solve reduce reduce_window select_and_scatter scatter scatter-add
    scatter-sub scatter-mul scatter-min scatter-max run_scoped jaxpr_call
    """.split()
)

# The opaque operations that we are familiar with. They keep their dtype like any other. But what
# they compile to follows from their parameters, and JAX knows how to batch all but the callbacks.
OPAQUE = frozenset(
    """
    pure_callback io_callback pallas_call bitcast_convert_type random_gamma random_gamma_grad
    """.split()
)

_ELEMENTWISE = """
    abs acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp complex conj cos cosh cospi digamma div erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac imag integer_pow lgamma log log1p
    log2 log2p1 logistic max min mul neg nextafter one_minus_square polygamma polynomial pow real
    regularized_incomplete_beta rem round rsqrt sign sin sinh sinpi sqrt square sub tan tanh tanpi
    zeta convert_element_type reduce_precision select_n
"""
_DISCRETE = """
    eq ne lt le gt ge eq_to le_to lt_to is_finite and or xor not clz population_count mulhi
    shift_left shift_right_arithmetic shift_right_logical argmax argmin iota platform_index
    reduce_and reduce_or reduce_xor axis_index program_id num_programs from_edtype to_edtype
    random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    raw_bits rng_bit_generator threefry2x32 threefry4x32 philox2x32 philox4x32 iota_2x32_shape
"""
_REDUCTIONS = """
    reduce_max reduce_min reduce_prod reduce_sum cumlogsumexp cummax cummin cumprod cumsum
    reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add sort top_k approx_top_k
"""
_MOVES = """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape rev
    slice split squeeze stack unstack tile transpose stop_gradient name optimization_barrier tie
    stage zeros_like empty empty2 after_all create_token dce_sink bias_fwd bias_bwd
    xla_metadata_value device_put sharding_constraint reshard layout_constraint relayout
"""
_LINEAR_ALGEBRA = """
    dot_general ragged_dot_general conv_general_dilated fft cholesky cholesky_update eig eigh
    eigh_jacobi geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr
    schur svd symmetric_product triangular_solve tridiagonal tridiagonal_solve
"""
_SPARSE = """
    bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
    bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general
    bcsr_extract bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_todense
    csr_fromdense csr_matmat csr_matvec csr_todense todense spsolve
"""
_COLLECTIVES = """
    all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all pbroadcast
    pgather pmax pmin ppermute psum psum_invariant pvary preduced reduce_scatter unreduced_psum
    unreduced_pmax unreduced_pmin unreduced_reduce_scatter reduced_vary_cast reduced_vary_cast_p
    vary_unreduced_cast vary_unreduced_cast_p
"""
_MEMORY = """
    new_ref empty_ref free_ref freeze get swap addupdate accum_grad_in_ref masked_load masked_swap
    atomic_rmw atomic_cas broadcast_to repeat roll multiple_of max_contiguous dma_start dma_wait
    semaphore_read semaphore_signal semaphore_wait get_barrier_semaphore delay
    with_memory_space_constraint debug_callback debug_print inspect_sharding check
"""
_GROUPS = _ELEMENTWISE, _DISCRETE, _REDUCTIONS, _MOVES, _LINEAR_ALGEBRA, _SPARSE, _COLLECTIVES
_NAMES = CALLS | HOLDERS | {name for group in (*_GROUPS, _MEMORY) for name in group.split()}


@cache
def belongs_to_jax(primitive: core.Primitive) -> bool:
    """Whether one of JAX's own modules holds this primitive.

    The name is not enough to tell, because a library may call a primitive of its own `square`.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(value is primitive for module in modules for value in vars(module).values())


def is_known(primitive: core.Primitive) -> bool:
    """Whether a primitive computes in float64 when it is given float64."""
    return primitive.name in _NAMES and belongs_to_jax(primitive)
