"""What each op does to its arguments and results, where PyTorch's schema says too little or the wrong thing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradtape import _collectives
from gradtape._dispatch_keys import callable_for, feels_autocast

# Their schemas mark no alias, though they share their input's memory.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "_reshape_alias"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# They replace their first argument's values without reading them.
_OVERWRITING = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided", "is_same_size", "is_pinned"}
_HAVE_BETA = {"addmm", "addmv", "addr", "addbmm", "baddbmm", "_sparse_addmm", "sparse_sampled_addmm"}
# Workspaces, reserves and generator seeds, by their place among the results.
_SCRATCH_RESULTS = {
    "mkldnn_rnn_layer": {3},
    "_cudnn_rnn": {3},
    "miopen_rnn": {3},
    "cudnn_batch_norm": {3},
    "_batch_norm_with_update": {3},
    "_batch_norm_no_update": {3},
    "_cudnn_init_dropout_state": {0},
    "_thnn_fused_lstm_cell": {2},
    "_thnn_fused_gru_cell": {1},
    "_ctc_loss": {1},
    "_embedding_bag": {1, 2, 3},
    "_embedding_bag_forward_only": {1, 2, 3},
    "log_sigmoid_forward": {1},
}
_SCRATCH_NAMES = {"philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask"}
_RUNNING_STATISTICS = {"running_mean", "running_var"}
_UNMARKED_BATCH_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm", "_batch_norm_impl_index"),
    *("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
}
_LIST_PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")
# FSDP's own ops: their access, and what they produce. This one writes a slice of its second argument, and returns both.
_CORRECTED = {"fsdp::all_gather_copy_in": (["read", "ignore"], ["written", "view"])}
_UNRECORDED_NAMESPACES = {"profiler", "prim"}


class Schema(NamedTuple):
    name: str
    call: Callable[..., Any]
    parameters: list[str]
    access: list[str]
    """For each parameter: read, update, overwrite or ignore."""
    produces: list[str]
    """For each result: result, view, written, unwritten or scratch."""
    recorded: bool = True
    pointwise: bool = False
    random: bool = False
    lanes: bool = False
    """It treats the tensors of its lists one by one."""
    training_flag: int | None = None
    """The parameter without which it updates nothing."""
    dropout_rate: int | None = None
    """The positional parameter without which it draws nothing."""
    has_beta: bool = False
    """With beta=0 it does not read its first argument."""
    collective: bool = False
    """Then `_collectives.describe` gives the access of each call."""
    feels_autocast: bool = False


def _is_view(op: Any) -> bool:
    if op._opname in _UNMARKED_VIEWS or torch.Tag.inplace_view in op.tags:
        return True
    # A composite such as reshape may copy.
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(op.is_view) and not op.has_kernel_for_dispatch_key(composite)


def _access(name: str, index: int, parameter: Any) -> str:
    if parameter.alias_info is not None and parameter.alias_info.is_write:
        return "overwrite" if parameter.is_out or (index == 0 and name in _OVERWRITING) else "update"
    if parameter.name in _RUNNING_STATISTICS and name in _UNMARKED_BATCH_NORMS:
        return "update"
    return "ignore" if index == 0 and (name in _SHAPE_ONLY or name.endswith("_like")) else "read"


def _produces(name: str, index: int, result: Any) -> str:
    if index in _SCRATCH_RESULTS.get(name, ()) or result.name in _SCRATCH_NAMES:
        return "scratch"
    return "unwritten" if name in _UNWRITTEN else "result"


def describe(op: Any) -> Schema:
    if not isinstance(op, torch._ops.OpOverload):
        return Schema(f"higher_order.{op.name()}.default", op, [], [], [])
    arguments, returns = op._schema.arguments, op._schema.returns
    parameters = [parameter.name for parameter in arguments]
    # The tables speak of ATen, and a custom op may have any name.
    name = op._opname if op.namespace == "aten" else ""
    recorded = op.namespace not in _UNRECORDED_NAMESPACES
    if op.name() in _CORRECTED:
        access, produces = _CORRECTED[op.name()]
    elif _collectives.is_wait(op) or (op.namespace == "aten" and _is_view(op)):
        access, produces = ["ignore"] * len(arguments), ["view"] * len(returns)
    else:
        access = [_access(name, index, parameter) for index, parameter in enumerate(arguments)]
        produces = [_produces(name, index, result) for index, result in enumerate(returns)]
    has_flag = name in _UNMARKED_BATCH_NORMS and "training" in parameters
    rates = (index for index, it in enumerate(arguments) if name and it.name == "dropout_p" and not it.kwarg_only)
    return Schema(
        name=f"{op.namespace}.{op._opname}.{op._overloadname}",
        call=callable_for(op),
        parameters=parameters,
        access=access,
        produces=produces,
        recorded=recorded,
        pointwise=torch.Tag.pointwise in op.tags or name in ("_to_copy", "copy_"),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        lanes=name.startswith(_LIST_PREFIXES),
        training_flag=parameters.index("training") if has_flag else None,
        dropout_rate=next(rates, None),
        has_beta=name.rstrip("_") in _HAVE_BETA,
        collective=_collectives.is_collective(op),
        feels_autocast=feels_autocast(op),
    )
