"""A record-and-replay debugger for autograd graphs.

    with gradtape.record("run.tape"):
        train()

    trace = gradtape.open("run.tape")

Importing this package imports no framework.
"""

from gradtape import _notebook
from gradtape._magic import load_ipython_extension as load_ipython_extension
from gradtape._native import VERSION as __version__
from gradtape._native import TraceError
from gradtape._options import HarmError
from gradtape._recording import keep, mark, record
from gradtape._trace import Layer, Op, Pass, Stats, Step, Tensor, Trace, diff, open

__all__ = [
    "HarmError",
    "Layer",
    "Op",
    "Pass",
    "Stats",
    "Step",
    "Tensor",
    "Trace",
    "TraceError",
    "__version__",
    "diff",
    "keep",
    "mark",
    "open",
    "record",
]

if _notebook.shell() is not None:
    load_ipython_extension(_notebook.shell())
