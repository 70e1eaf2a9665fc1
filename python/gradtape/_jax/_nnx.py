"""The names of Flax NNX's variables, which its transforms hand to JAX by number."""

import contextlib
import sys
import traceback

from gradtape._keras import Variable

NUMBERED = "states"
"""It is in the name of each such argument."""


def variables_in_call() -> dict[int, Variable]:
    """Of the modules that the transform under way was given, by the ids of their arrays."""
    nnx, found = sys.modules.get("flax.nnx"), {}
    for frame, _ in traceback.walk_stack(sys._getframe()) if nnx else ():
        if nnx and frame.f_globals.get("__name__", "").startswith("flax.nnx.transforms"):
            # With a Flax that has moved these, they keep their numbers.
            with contextlib.suppress(AttributeError, TypeError):
                given = [*frame.f_locals.get("args", ()), *frame.f_locals.get("kwargs", {}).values()]
                for module in (it for it in reversed(given) if isinstance(it, nnx.Pytree)):
                    for path, it in nnx.iter_graph(module):
                        if isinstance(it, nnx.Variable):
                            found[id(it.get_raw_value())] = Variable(
                                "/".join(map(str, path)), isinstance(it, nnx.Param)
                            )
    return found
