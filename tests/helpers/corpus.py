"""The runs with known answers in `tests/cases`, and the engine's models, each as a way to record it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CASES = Path(__file__).resolve().parent.parent / "cases"
_ELSEWHERE = ("cuda", "jax", "tensorflow")
"""They need a GPU, or a Python with another framework."""
_SMALL_GPT = "gpt --width 16 --layers 1 --batch 2 --length 16"
_MODELS = {
    "gpt": f"{_SMALL_GPT} --dropout 0.1 --steps 4",
    "gpt_f16": f"{_SMALL_GPT} --dtype f16 --steps 8",
    "gpt_nan": f"{_SMALL_GPT} --dtype f16 --create-graph",
    "gpt_index": f"{_SMALL_GPT} --context 12",
    "lstm": "lstm --width 8 --layers 1 --batch 4 --length 4 --steps 4",
    "gru": "gru --width 8 --layers 1 --batch 4 --length 4 --steps 4",
    "gcn": "gcn --members 100 --steps 4",
    "gcn_peak": "gcn --learn-edges --members 16 --edges 64 --width 192 --memory-limit 48MiB",
    "vae": "vae --length 6 --width 16 --steps 4",
    "vae_leak": "vae --keep-loss --length 6 --width 16 --batch 512 --memory-limit 12MiB",
}


@dataclass(frozen=True)
class Case:
    name: str
    """As in `nan/ok_causal_mask`."""
    command: tuple[str, ...]
    """The arguments of `gradtape` that write `run.tape`, once `script` is in the folder as `train.py`."""
    script: Path | None = None
    expected: dict[str, Any] = field(default_factory=dict)

    @property
    def raises(self) -> bool:
        return self.expected.get("raises", self.expected["verdict"] in ("oom", "error"))

    def mistakes_in(self, answer: dict[str, Any]) -> list[str]:
        """Where a diagnosis differs from the known answer."""
        place = answer["holders"][0] if answer.get("holders") else answer
        found = {key: answer.get(key) for key in ("verdict", "cause", "mechanism", "phase", "module", "rank")}
        found |= {"steps": answer.get("step"), "lines": place.get("line")}
        found["ops"] = answer.get("op") and answer["op"].split(".")[1]
        allowed = {key: (it or [None]) if isinstance(it, list) else [it] for key, it in self.expected.items()}
        wrong = [
            f"{key}: {it} is not in {allowed[key]}" for key, it in found.items() if it not in allowed.get(key, [it])
        ]
        if "lines" in allowed and Path(place.get("file") or "").name != "train.py":
            wrong.append(f"the file is {place.get('file')}")
        words = f"{answer.get('explanation')} {answer.get('advice')}"
        wrong += [f"it mentions {fact}" for fact in allowed.get("avoids", []) if fact in words]
        return wrong + [f"it does not mention {fact}" for fact in allowed.get("mentions", []) if fact not in words]

    def put_in(self, folder: Path) -> None:
        if self.script:
            (folder / "train.py").write_bytes(self.script.read_bytes())


def cases_in(*folders: str) -> list[Case]:
    cases = []
    for folder in folders:
        for name, facts in json.loads((CASES / folder / "expected.json").read_text()).items():
            limit = ["--memory-limit", str(facts["memory_limit"])] if "memory_limit" in facts else []
            command = "record", *limit, "train.py", *facts.get("args", [])
            cases.append(Case(f"{folder}/{name}", command, CASES / folder / f"{facts.get('script', name)}.py", facts))
    return cases


def corpus(*, large: bool = False) -> list[Case]:
    """`large` adds the pretrained models, which need a download and take longer than all the rest."""
    folders = sorted(path.parent.name for path in CASES.glob("*/expected.json") if path.parent.name not in _ELSEWHERE)
    models = [Case(f"engine/{name}", ("train", *it.split(), "--record", "run.tape")) for name, it in _MODELS.items()]
    return cases_in(*(folder for folder in folders if large or folder != "real")) + models
