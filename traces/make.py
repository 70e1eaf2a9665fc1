"""Makes the sample traces anew, each from one `gradtape train` command."""

import shutil
import subprocess
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SAMPLES = {
    "healthy": "gru --width 8 --layers 1 --batch 4 --length 4 --steps 5",
    "nan": "gpt --dtype f16 --create-graph --width 16 --layers 1 --batch 2 --length 16",
    "oom-peak": "gcn --learn-edges --members 16 --edges 64 --width 192 --memory-limit 48MiB",
    "oom-leak": "vae --keep-loss --length 6 --width 16 --batch 512 --memory-limit 12MiB",
    "index": "gpt --width 16 --layers 1 --batch 2 --length 16 --context 12",
}

for name, words in SAMPLES.items():
    shutil.rmtree(FOLDER / f"{name}.tape", ignore_errors=True)
    command = ["cargo", "run", "--quiet", "--release", "--", "train", *words.split(), "--record", f"{name}.tape"]
    failed = subprocess.run(command, cwd=FOLDER, check=False).returncode == 2
    if failed == (name == "healthy") or not (FOLDER / f"{name}.tape").exists():
        raise SystemExit(f"{name} did not end as it should")
