"""Where two observations of a case differ, a line for each place."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

from observations import Observation

_ABSENT = "<absent>"
_WIDTH = 200


def differences(base: Observation, new: Observation, aspects: Iterable[str] | None = None) -> list[str]:
    """Of all aspects, unless some are named."""
    if aspects is not None:
        aspects = list(aspects)
        base, new = ({aspect: side[aspect] for aspect in aspects} for side in (base, new))
    return list(_between(base, new, ""))


def differences_from(base: Observation, observe: Callable[[], Observation]) -> list[str]:
    """Some keyframes have a budget of time, which one stall can use up. A run that only lacks some is run again."""
    new = observe()
    only_lacks_keyframes = set(new["kept"]) < set(base["kept"]) and not differences(base, new | {"kept": base["kept"]})
    return differences(base, observe() if only_lacks_keyframes else new)


def _is_near(base: Any, new: Any) -> bool:
    """The last digits of a sum depend on its order. Digests tell whether tensors have the same bits."""
    are_floats = isinstance(base, float) and isinstance(new, float)
    return are_floats and (math.isclose(base, new, rel_tol=1e-6) or (math.isnan(base) and math.isnan(new)))


def _between(base: Any, new: Any, path: str) -> Iterator[str]:
    if base == new or _is_near(base, new):
        return
    if isinstance(base, dict) and isinstance(new, dict):
        for key in base | new:
            yield from _between(base.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}".lstrip("."))
    elif isinstance(base, list) and isinstance(new, list) and any(isinstance(it, str | dict) for it in base + new):
        # One op more or less moves all that follow, so only the first is shown.
        unequal = [index for index, pair in enumerate(zip(base, new, strict=False)) if any(_between(*pair, ""))]
        if not unequal and len(base) == len(new):
            return
        first = unequal[0] if unequal else min(len(base), len(new))
        if len(base) != len(new):
            yield f"{path}: {len(base)} entries became {len(new)}"
        elif len(unequal) > 1:
            yield f"{path}: {len(unequal)} of {len(base)} entries differ"
        yield from _between([*base, _ABSENT][first], [*new, _ABSENT][first], f"{path}[{first}]")
    else:
        texts = [it if isinstance(it, str) else json.dumps(it) for it in (base, new)]
        shared = next((at for at, pair in enumerate(zip_longest(*texts)) if pair[0] != pair[1]), 0)
        start = max(shared - _WIDTH * 3 // 4, 0)
        was, now = (("..." if start else "") + text[start : start + _WIDTH] for text in texts)
        yield f"{path}: {was} became {now}" if len(was + now) < 80 else f"{path}:\n    - {was}\n    + {now}"
