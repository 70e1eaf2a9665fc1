"""An op's row in gradtape's table of ops. `ops/src/traits.rs` explains the columns."""

import functools
import json
from types import SimpleNamespace
from typing import Any

from gradtape._native import op_traits


def full_name(op: Any) -> str:
    return f"{op.namespace}.{op._opname}.{op._overloadname}"


@functools.cache
def traits(op: Any) -> SimpleNamespace:
    return SimpleNamespace(**json.loads(op_traits(full_name(op))))
