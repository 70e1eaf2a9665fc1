"""The lists and optionals of a graph, as plain Python values. Only stacking a list is an op of the trace."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape._arrays._ops import CannotLowerError, Ops
from gradtape._arrays._value import Value


class TensorList(NamedTuple):
    items: tuple[Any, ...]
    """`None` stands for zeros."""
    shape: Any
    """Of an item, with -1 for what is not known."""


class Optional(NamedTuple):
    values: Sequence[Any] | None


def _number(value: float, dtype: Any = np.int32) -> Value:
    return Value(np.asarray(value, dtype))


def _item(items: TensorList, item: Any, shape: Value, op: Any) -> Any:
    if item is not None:
        return item
    dtype = op.get_attr("element_dtype")
    if not dtype.is_numeric and not dtype.is_bool:
        return TensorList((), np.asarray(-1))
    shapes = [*[it.shape for it in items.items if it is not None][:1], shape.array, items.shape]
    if (known := next((it for it in shapes if np.ndim(it) == 1 and min(it, default=0) >= 0), None)) is None:
        raise CannotLowerError
    return Value(np.zeros((), dtype.as_numpy_dtype)).expanded([int(size) for size in known])


def _stacked(ops: Ops, op: Any, items: TensorList, chosen: Sequence[Any], shape: Value) -> Value:
    if not chosen:
        return _item(items, None, shape, op).unsqueezed(0)[:0]  # type: ignore[no-any-return]
    return ops.stacked([_item(items, item, shape, op) for item in chosen])


def _with(items: TensorList, changes: dict[int, Any]) -> TensorList:
    grown = [*items.items, *[None] * (max(changes, default=0) + 1 - len(items.items))]
    for at, item in changes.items():
        grown[at] = item
    return items._replace(items=tuple(grown))


def _rows(value: Value, places: Value) -> dict[int, Value]:
    return {int(at): value[row] for row, at in enumerate(places.array)}


def zeros_like(value: Any) -> Any:
    if isinstance(value, TensorList):
        return value._replace(items=tuple(item and zeros_like(item) for item in value.items))
    if isinstance(value, Optional):
        return Optional(value.values and [zeros_like(item) for item in value.values])
    return Value(np.zeros((), value.dtype)).expanded(value.shape)


def added(ops: Ops, a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, TensorList):
        return a._replace(items=tuple(added(ops, *pair) for pair in zip(a.items, b.items, strict=True)))
    if isinstance(a, Optional):
        return Optional(a.values and [added(ops, *pair) for pair in zip(a.values, b.values, strict=True)])
    return ops.add(a, b)


OPS: dict[str, Callable[..., list[Any]]] = {
    "EmptyTensorList": lambda ops, op, shape, most: [TensorList((), shape.array)],
    "TensorListReserve": lambda ops, op, shape, count: [TensorList((None,) * int(count.array), shape.array)],
    "TensorListFromTensor": lambda ops, op, x, shape: [
        TensorList(tuple(x[at] for at in range(x.shape[0])), np.asarray(x.shape[1:]))
    ],
    "TensorListScatterV2": lambda ops, op, x, places, shape, count: [
        _with(TensorList((None,) * int(count.array), shape.array), _rows(x, places))
    ],
    "TensorListScatterIntoExistingList": lambda ops, op, items, x, places: [_with(items, _rows(x, places))],
    "TensorListLength": lambda ops, op, items: [_number(len(items.items))],
    "TensorListElementShape": lambda ops, op, items: [_number(items.shape, op.outputs[0].dtype.as_numpy_dtype)],
    "TensorListResize": lambda ops, op, items, count: [
        items._replace(items=(items.items + (None,) * int(count.array))[: int(count.array)])
    ],
    "TensorListGetItem": lambda ops, op, items, at, shape: [_item(items, items.items[int(at.array)], shape, op)],
    "TensorListSetItem": lambda ops, op, items, at, item: [_with(items, {int(at.array): item})],
    "TensorListPushBack": lambda ops, op, items, item: [items._replace(items=(*items.items, item))],
    "TensorListPopBack": lambda ops, op, items, shape: [
        items._replace(items=items.items[:-1]),
        _item(items, items.items[-1], shape, op),
    ],
    "TensorListStack": lambda ops, op, items, shape: [_stacked(ops, op, items, items.items, shape)],
    "TensorListGather": lambda ops, op, items, places, shape: [
        _stacked(ops, op, items, [items.items[at] for at in places.array], shape)
    ],
    "OptionalNone": lambda ops, op: [Optional(None)],
    "OptionalFromValue": lambda ops, op, *values: [Optional(values)],
    "OptionalHasValue": lambda ops, op, optional: [_number(optional.values is not None, bool)],
    "OptionalGetValue": lambda ops, op, optional: list(optional.values),
}
