"""Prints as JSON what the last attempt in a trace holds: trace_contents.py TRACE.

It is a program of its own, so that each build reads its own traces.
"""

import json
import sys
from typing import Any

import gradtape


def brief(value: Any) -> str:
    if isinstance(value, gradtape.Tensor):
        return f"{value.dtype}{list(value.shape)}" + (f" ({value.label})" if value.label else "")
    return f"[{', '.join(map(brief, value))}]" if isinstance(value, list | tuple) else str(value)


def public(value: object) -> dict[str, Any]:
    return {name: it for name, it in vars(value).items() if not name.startswith("_")}


def contents(trace: gradtape.Trace) -> dict[str, list[Any]]:
    # Ids also count the frees between ops, which come when Python's collector pleases.
    positions: dict[int | None, int] = {}
    ops, digests = [], []
    for op in trace.ops():
        positions[op.id] = len(ops)
        arguments = ", ".join(brief(value) for value in op.arguments.values())
        place = f"step {op.step} {op.phase} {op.module} {op.file}:{op.line}"
        link = f" of op {positions.get(op.forward)}" if op.forward is not None else ""
        ops.append(f"{op.name}({arguments}) -> {brief(op.outputs)} {place}{link} {op.error or ''}".rstrip())
        # What arrives from outside may be unwritten memory. If it is read, it shows in the reader's results.
        measured = () if op.name == "gradtape.arrival" else op.outputs
        digests.append(" ".join([op.name, *(str(it.stats and it.stats.digest) for it in measured)]))
    passes = [{"step": step.number, **public(each)} for step in trace.steps for each in step.passes]
    return {"ops": ops, "digests": digests, "passes": passes}


if __name__ == "__main__":
    info = gradtape.open(sys.argv[1]).info()
    ranks = {f"rank {rank}": contents(gradtape.open(sys.argv[1], rank=rank)) for rank in range(info["ranks"])}
    found = {aspect: {rank: it[aspect] for rank, it in ranks.items()} for aspect in ("ops", "digests", "passes")}
    facts = {key: info[key] for key in ("attempts", "complete", "optimizers", "marks", "notes", "missing")}
    json.dump(found | {"kept": info["replayable_steps"], "info": facts}, sys.stdout)
