"""Makes the sample traces anew, each from one `gradtape train` command."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SAMPLES = {
    "healthy": "gru --width 8 --layers 1 --batch 4 --length 4 --steps 5",
    "nan": "gpt --dtype f16 --create-graph --width 16 --layers 1 --batch 2 --length 16",
    "oom-peak": "gcn --learn-edges --members 16 --edges 64 --width 192 --memory-limit 48MiB",
    "oom-leak": "vae --keep-loss --length 6 --width 16 --batch 512 --memory-limit 12MiB",
    "index": "gpt --width 16 --layers 1 --batch 2 --length 16 --context 12",
    "cuda-error": "gpt --width 8 --heads 2 --layers 1 --batch 2 --length 4 --steps 3 --device cuda:0",
}

with tempfile.TemporaryDirectory() as driver:
    # The stand-in for NVIDIA's driver lets a matrix product meet an illegal address, and tells of it 300 calls later.
    subprocess.run(["cargo", "build", "--quiet", "--release", "--package=gradtape-fake-cuda"], cwd=FOLDER, check=True)
    shutil.copy(FOLDER.parent / "target/release/libfake_cuda.so", Path(driver, "libcuda.so.1"))
    faulty = {"FAKE_CUDA_FAULT": "700@small_product:58", "FAKE_CUDA_STICKY": "true", "FAKE_CUDA_LAG": "300"}
    for name, words in SAMPLES.items():
        shutil.rmtree(FOLDER / f"{name}.tape", ignore_errors=True)
        command = ["cargo", "run", "--quiet", "--release", "--", "train", *words.split(), "--record", f"{name}.tape"]
        failed = (
            subprocess.run(command, cwd=FOLDER, env=os.environ | faulty | {"LD_LIBRARY_PATH": driver}).returncode == 2
        )
        if failed == (name == "healthy") or not (FOLDER / f"{name}.tape").exists():
            raise SystemExit(f"{name} did not end as it should")
