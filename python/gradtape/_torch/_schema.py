"""What each op does to its arguments and results, by PyTorch's schema and by gradtape's table of ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradtape._torch import _collectives
from gradtape._torch._dispatch_keys import callable_for, feels_autocast
from gradtape._torch._traits import full_name, traits

# Generator seeds and the like, by their names among the results.
_SCRATCH_NAMES = {"philox_seed", "philox_offset", "rng_state", "unused", "debug_attn_mask"}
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
    is_per_tensor: bool = False
    """It treats the tensors of its lists one by one."""
    training_flag: int | None = None
    """The parameter without which it updates nothing."""
    has_beta: bool = False
    """With beta=0 it does not read its first argument."""
    collective: bool = False
    """Then `_collectives.describe` gives the access of each call."""
    feels_autocast: bool = False
    graph: int | None = None
    """Its name in the trace, if this is compiled code."""


def _is_view(op: Any) -> bool:
    if traits(op).results == "Views":
        return True
    if op.namespace != "aten":
        return False
    if torch.Tag.inplace_view in op.tags:
        return True
    # A composite such as reshape may copy.
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(op.is_view) and not op.has_kernel_for_dispatch_key(composite)


def _access(row: Any, index: int, parameter: Any) -> str:
    if parameter.alias_info is not None and parameter.alias_info.is_write:
        return "overwrite" if parameter.is_out or (index == 0 and row.first == "Overwritten") else "update"
    if parameter.name in row.updates:
        return "update"
    return "ignore" if (index == 0 and row.first == "ShapeOnly") or parameter.name == row.generator else "read"


def _produces(row: Any, index: int, result: Any) -> str:
    if index in row.scratch or result.name in _SCRATCH_NAMES:
        return "scratch"
    return "unwritten" if row.results == "Unwritten" else "result"


def describe(op: Any) -> Schema:
    if not isinstance(op, torch._ops.OpOverload):
        return Schema(f"higher_order.{op.name()}.default", op, [], [], [])
    arguments, returns = op._schema.arguments, op._schema.returns
    parameters = [parameter.name for parameter in arguments]
    row = traits(op)
    if row.results == "SliceAndWhole":
        access, produces = ["read", "ignore"], ["written", "view"]
    elif _is_view(op):
        access, produces = ["ignore"] * len(arguments), ["view"] * len(returns)
    else:
        access = [_access(row, index, parameter) for index, parameter in enumerate(arguments)]
        produces = [_produces(row, index, result) for index, result in enumerate(returns)]
    return Schema(
        name=full_name(op),
        call=callable_for(op),
        parameters=parameters,
        access=access,
        produces=produces,
        recorded=op.namespace not in _UNRECORDED_NAMESPACES,
        pointwise=torch.Tag.pointwise in op.tags or row.pointwise,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        is_per_tensor=row.lists != "Whole" and not row.custom,
        training_flag=parameters.index("training") if row.updates and "training" in parameters else None,
        has_beta=row.first == "ScaledByBeta",
        collective=_collectives.is_collective(op),
        feels_autocast=feels_autocast(op),
    )
