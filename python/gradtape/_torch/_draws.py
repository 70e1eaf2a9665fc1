"""Drawing a random op's numbers again for a keyframe, without disturbing the program's own generators."""

from typing import Any

import torch

from gradtape._torch import _masks, _tensors
from gradtape._torch._traits import traits


def _rebuilt(value: Any) -> Any:
    match value:
        case tuple(("constant", name)):
            return getattr(torch, name)
        case tuple(("device", name)):
            return torch.device(name)
        case tuple(("tensor", dtype, shape, strides, device)):
            return torch.empty_strided(shape, strides, dtype=_tensors.DTYPES[dtype], device=device)
        case list():
            return [_rebuilt(item) for item in value]
    return value


def _called(name: str, arguments: dict[str, Any], state: bytes) -> Any:
    family = getattr(torch.ops.aten, name.split(".")[1])
    overloads = [getattr(family, overload) for overload in family.overloads()]
    own = getattr(family, name.split(".")[2])
    if traits(own).generator:
        arguments[traits(own).generator].copy_(_tensors.from_bytes(state))
        return own._op(**arguments)
    device = _tensors.device_among(list(arguments.values()))

    def parameters(op: Any) -> set[str]:
        return {parameter.name for parameter in op._schema.arguments}

    seeded = next((op for op in [own, *overloads] if parameters(op) == parameters(own) | {"generator"}), None)
    if seeded is not None:
        generator = torch.Generator(device).set_state(_tensors.from_bytes(state))
        return seeded._op(**arguments | {"generator": generator})
    with _tensors.drawing_from(device, _tensors.from_bytes(state)):
        return own._op(**arguments)


def result(name: str, described: dict[str, Any], output: int, state: bytes) -> bytes:
    """The memory of one of the op's results. Its tensor arguments matter only by their layouts."""
    results = _called(name, {key: _rebuilt(value) for key, value in described.items()}, state)
    drawn = list(_tensors.strided_tensors(results))[output]
    return _tensors.to_bytes(drawn.as_strided([drawn.numel()], [1]))


def mask(name: str, described: dict[str, Any], state: bytes, most_bytes: int) -> bytes | None:
    """The dropout mask inside a fused kernel, unless it is too large."""
    arguments = {key: _rebuilt(value) for key, value in described.items()}
    find = _masks.of_attention if "query" in arguments else _masks.of_recurrent_layers
    found = find(lambda given: _called(name, given, state)[0], arguments, most_bytes)
    return None if found is None else _tensors.to_bytes(found)
