"""Makes the seeds anew: small packed traces of each front end, one for each kind of failure."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
PROGRAM = """\
import sys, torch
from torch import nn
flaw = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(6, 4), nn.Conv1d(3, 2, 2), nn.LayerNorm(3), nn.Dropout(), nn.Flatten(), nn.Tanh())
optimizer, kept = torch.optim.Adam(model.parameters(), fused=True), []
for step in range(12 if flaw == "leak" else 2):
    now = flaw if step else ""
    scores = model(torch.randint(6, (2, 3)) + (now == "index") * 4)
    if now == "write":
        scores += 1
    if now == "leak":
        kept.append(torch.ones(1 << 16)[:1])
    loss = nn.functional.cross_entropy((scores.abs() + (now != "nan")).sqrt(), torch.tensor([1, 2]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def gradtape(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "gradtape", *words], check=words[0] == "report", capture_output=True)


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    Path("train.py").write_text(PROGRAM)
    for flaw in ("nan", "index", "write", "leak"):
        gradtape("record", "-o", f"{flaw}.tape", "--memory-limit", "2MiB", "train.py", flaw)
        gradtape("report", f"{flaw}.tape", "--full", "-o", FOLDER / f"seeds/torch-{flaw}.tape")
    gradtape("report", "nan.tape", "-o", FOLDER / "seeds/torch-cut.tape")
    for name in ("nan", "oom-peak", "oom-leak"):
        gradtape("report", FOLDER.parent / f"traces/{name}.tape", "-o", FOLDER / f"seeds/engine-{name}.tape")
    os.chdir(FOLDER)

# A report has one rank, no regions and no layers' history, so these seeds are a recording's files, joined.
for name in ("torch-ranks", "torch-compiled", "torch-suspect", "jax-nan", "tensorflow-nan"):
    files = sorted(FOLDER.parent.glob(f"traces/format-1/{name}.tape/*/*/*.chunks"))
    (FOLDER / f"seeds/{name}.tape").write_bytes(b"".join(file.read_bytes() for file in files))

# All that a server says while its trace is read.
serve = f"{sys.executable} -m gradtape serve | tee answers/torch-cut.bin"
with tempfile.TemporaryDirectory() as cache:
    os.environ.update(GRADTAPE_SSH=f"sh -c '{serve}'", XDG_CACHE_HOME=cache)
    gradtape("export", "here:seeds/torch-cut.tape", "--format", "html", "-o", Path(cache, "run.html"))
