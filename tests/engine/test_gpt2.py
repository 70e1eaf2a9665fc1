"""The engine fine-tunes the real distilgpt2 on a real text, beside PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from commands import TESTS, ask, command

TEXT = TESTS.parent / "LICENSE-APACHE"
STEPS, BATCH, LENGTH = 10, 2, 64


@pytest.fixture(scope="module")
def weights():
    return Path(snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def pytorch_losses(model, tokens, steps):
    optimizer, losses = torch.optim.AdamW(model.eval().parameters(), lr=1e-4), []
    for step in range(steps):
        window = torch.tensor(tokens[step * BATCH * LENGTH :][: BATCH * LENGTH + 1])
        loss = torch.nn.functional.cross_entropy(
            model(window[:-1].view(BATCH, LENGTH)).logits.flatten(0, 1), window[1:]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def engine_losses(folder, steps, *more, text=TEXT):
    sizes = ["--steps", steps, "--batch", BATCH, "--length", LENGTH, "--dropout", 0]
    return ask("train", "gpt", "--weights", folder, "--data", text, *sizes, *more)["losses"]


def test_the_loss_follows_pytorch(weights):
    model, tokens = GPT2LMHeadModel.from_pretrained(weights), AutoTokenizer.from_pretrained(weights)(TEXT.read_text())
    # PyTorch's own f32 run strays from this by up to 1e-3, depending on the processor.
    expected = pytorch_losses(model.double(), tokens.input_ids, STEPS)
    found = engine_losses(weights, STEPS, "--save", "tuned.safetensors")
    print("greatest difference:", max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)))
    assert found == pytest.approx(expected, abs=1e-4, rel=0)

    tuned, start = load_file("tuned.safetensors"), load_file(weights / "model.safetensors")
    assert tuned.keys() == dict(model.named_parameters()).keys()
    name = "transformer.h.3.mlp.c_fc.weight"
    assert (tuned[name] - model.get_parameter(name)).norm() < 0.002 * (tuned[name] - start[name]).norm()


def test_an_older_folder_saved_on_windows_reads_the_same(weights):
    """It has no tokenizer.json, no prefix on its names, weights in f16, and a mark and CRLF in its text files."""
    config = GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=LENGTH, activation_function="gelu")
    model, folder = GPT2LMHeadModel(config).half().float(), Path("old model")
    folder.mkdir()
    save_file(
        {name: tensor.half() for name, tensor in model.transformer.state_dict().items()}, folder / "model.safetensors"
    )
    shutil.copy(weights / "vocab.json", folder)
    text = "Ünïcödé 😀 it's\n\n" + TEXT.read_text() * 8
    merges = (weights / "merges.txt").read_text(encoding="utf-8")
    for name, content in {
        "config.json": json.dumps(config.to_dict(), indent=1),
        "merges.txt": merges,
        "text": text,
    }.items():
        (folder / name).write_text(content, encoding="utf-8-sig", newline="\r\n")

    expected = pytorch_losses(model, AutoTokenizer.from_pretrained(weights)(text).input_ids, 3)
    assert engine_losses(folder, 3, text=folder / "text") == pytest.approx(expected, abs=1e-4, rel=0)

    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    done = command("train", "gpt", "--weights", folder)
    assert done.returncode == 2 and "cut short" in done.stderr, done.stderr
