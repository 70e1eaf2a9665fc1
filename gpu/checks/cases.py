"""Records one of the runs in `tests/cases/cuda` in the current folder, and judges its diagnosis and its replays."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/helpers"))
from corpus import Case, cases_in

CASES = {case.name.removeprefix("cuda/"): case for case in cases_in("cuda")}


def command(saved_as: str, *words: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, "-m", "gradtape", *words], capture_output=True, encoding="utf-8")
    Path(saved_as).write_text(done.stdout + done.stderr, encoding="utf-8")
    return done


def ask(saved_as: str, *words: str) -> dict[str, Any]:
    done = command(f"{saved_as}.json", *words, "--json")
    return json.loads(done.stdout) if done.returncode in (0, 1) else {"result": done.stderr.strip()}


def replay_mistakes(verdict: str) -> list[str]:
    """A step must fail again on the CPU, give the same bits on the GPU, and come close to the recording in PyTorch."""
    replays = {"cpu": ask("replay-cpu", "replay", "--backend", "engine")}
    if verdict != "oom":
        replays["cuda"] = ask("replay-cuda", "replay", "--backend", "engine", "--device", "cuda:0")
        replays["torch"] = ask("replay-torch", "replay", "--backend", "torch")
    mistakes = [
        f"the replay ({name}) is {replay['result']}, with reproduced: {replay.get('reproduced')}"
        for name, replay in replays.items()
        if replay["result"] not in ("identical", "close") or replay["reproduced"] is False
    ]
    if "cuda" in replays and replays["cuda"].get("digest") != replays["cpu"].get("digest"):
        mistakes.append("the engine gives other bits on the GPU")
    return mistakes


def check(case: Case) -> list[str]:
    case.put_in(Path())
    done = command("record.txt", *case.command)
    if (done.returncode != 0) != case.raises:
        return [f"record exited with {done.returncode}: {done.stderr[-400:]}"]
    answer, info = ask("diagnose", "diagnose"), ask("info", "info")
    mistakes = case.mistakes_in(answer) + info["missing"]
    return mistakes + (replay_mistakes(answer["verdict"]) if case.expected.get("replays", True) else [])


if __name__ == "__main__":
    sys.exit("; ".join(check(CASES[sys.argv[1]])) or 0)
