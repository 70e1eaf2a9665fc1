"""What PyTorch's collectives do to their arguments, which their schemas do not say, and who takes part."""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradtape._torch._traits import traits

_EAGER, _FUNCTIONAL = "c10d", "_c10d_functional"
_GROUP_PARAMETERS = {"process_group", "group_name"}


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    """In the world, and empty if they are not known."""


_UNKNOWN = Group("", ())
_groups: "weakref.WeakKeyDictionary[Any, Group]" = weakref.WeakKeyDictionary()


def is_collective(op: Any) -> bool:
    names = (parameter.name for parameter in op._schema.arguments)
    return op.namespace in (_EAGER, _FUNCTIONAL) and not _GROUP_PARAMETERS.isdisjoint(names)


def place_in_world() -> tuple[int, int] | None:
    """The rank and the world size, once the program has joined its peers."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _process_group(given: Any) -> Any:
    if isinstance(given, str):
        return torch._C._distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(given) if isinstance(given, torch.ScriptObject) else given


def _members(process_group: Any) -> Group:
    if process_group not in _groups:
        _groups[process_group] = Group(process_group.group_name, tuple(dist.get_process_group_ranks(process_group)))
    return _groups[process_group]


@functools.cache
def _channel(name: str, sender: int, receiver: int) -> Group:
    """Messages from one rank to another are counted as a group of their own."""
    return Group(f"{name}: {sender} to {receiver}", (sender, receiver))


def _group_of(kind: str | None, given: dict[str, Any], process_group: Any) -> Group:
    group = _members(process_group)
    if kind not in ("Send", "Receive"):
        return _UNKNOWN if kind == "Batch" else group
    own = process_group.rank()
    sender, receiver = (own, given["dst"]) if kind == "Send" else (given["src"], own)
    return _channel(group.name, group.ranks[sender], group.ranks[receiver])


def _access(op: Any, parameter: Any, is_root: bool) -> str:
    kind = traits(op).collective
    is_written = parameter.alias_info is not None and parameter.alias_info.is_write
    if kind == "Barrier":
        return "ignore"
    if kind == "Receive" or parameter.name.startswith("out"):
        return "ignore" if kind == "Gather" and not is_root else "overwrite"
    if kind == "Broadcast":
        return "read" if is_root else "overwrite" if traits(op).in_place else "ignore"
    return "update" if is_written or (parameter.name == "tensors" and kind != "Send") else "read"


def describe(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Group, list[str]]:
    """The group of one call, and for each parameter whether it is read, updated, overwritten or ignored."""
    parameters = op._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | (kwargs or {})
    group, is_root = _UNKNOWN, False
    # The op itself will say what is wrong with its arguments. And a group need not be one that PyTorch has listed.
    with contextlib.suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        process_group = _process_group(given.get("process_group", given.get("group_name")))
        is_root = given.get("root_rank", given.get("src")) == process_group.rank()
        group = _group_of(traits(op).collective, given, process_group)
    return group, [_access(op, parameter, is_root) for parameter in parameters]
