"""A record-and-replay debugger for autograd graphs.

    with gradtape.record("run.tape"):
        train()

    trace = gradtape.open("run.tape")

Importing this package imports no framework.
"""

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
