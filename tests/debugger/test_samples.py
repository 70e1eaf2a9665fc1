"""Which sample of a data set lies behind a NaN, a bad label or a spike."""

import contextlib
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import gradtape
from commands import ask, assert_close_on_engine, assert_report_reproduces, command, diagnosed, exported_script
from support import assert_replays, pinning, read_ahead, train

ODD = 117


def data(size=1.0, label=0):
    """The third tensor is each sample's own index, which tells the test what the loader really gave."""
    x, y = torch.randn(400, 4), torch.randint(3, (400,))
    x[ODD] *= size
    y[ODD] = label
    return TensorDataset(x, y, torch.arange(400))


def fit(loader, seen, loss_of=F.cross_entropy, epochs=1):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(epochs):
        for x, y, indices in loader:
            seen.append(indices.tolist())
            loss = loss_of(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


class Overtaken(TensorDataset):
    """Of four workers, one is slow with the third batch before the odd sample's, so that one comes before its turn."""

    def __init__(self, samples, order):
        super().__init__(*samples.tensors)
        self.slow, self.is_fetched = order[order.index(ODD) - 3 * 8], torch.multiprocessing.Event()

    def __getitem__(self, index):
        if index == ODD:
            self.is_fetched.set()
        elif index == self.slow:
            assert self.is_fetched.wait(60)
            time.sleep(0.5)
        return super().__getitem__(index)


def into_one_buffer():
    buffers = []

    def collate(samples):
        columns = list(zip(*samples, strict=True))
        buffers[:] = buffers or [torch.stack(column) for column in columns]
        return [torch.stack(column, out=buffer) for column, buffer in zip(columns, buffers, strict=True)]

    return collate


def copied_ahead(loader):
    """As batches that are moved to a GPU while earlier steps run."""
    return read_ahead([it.to(copy=True) for it in batch] for batch in loader)


def late_order():
    return [*torch.randperm(280).add(120).tolist(), *torch.randperm(120).tolist()]


LOADERS = {
    "plain": lambda samples, order: DataLoader(samples, 8, sampler=order),
    "workers": lambda samples, order: DataLoader(samples, 8, sampler=order, num_workers=2),
    "before its turn": lambda samples, order: DataLoader(Overtaken(samples, order), 8, sampler=order, num_workers=4),
    "pinned": lambda samples, order: DataLoader(samples, 8, sampler=order, pin_memory=True),
    "workers, pinned": lambda samples, order: DataLoader(samples, 8, sampler=order, num_workers=2, pin_memory=True),
    "read ahead": lambda samples, order: read_ahead(DataLoader(samples, 8, sampler=order)),
    "workers, read ahead": lambda samples, order: read_ahead(DataLoader(samples, 8, sampler=order, num_workers=2)),
    "copied ahead": lambda samples, order: copied_ahead(DataLoader(samples, 8, sampler=order)),
    "one buffer": lambda samples, order: DataLoader(samples, 8, sampler=order, collate_fn=into_one_buffer()),
    "one buffer, copied ahead": lambda samples, order: copied_ahead(LOADERS["one buffer"](samples, order)),
}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(params=LOADERS)
def loader_of(request):
    with pinning() if "pinned" in request.param else contextlib.nullcontext():
        yield LOADERS[request.param]


def assert_names_the_sample(found, seen):
    row = next(batch.index(ODD) for batch in seen if ODD in batch)
    assert (found["rows"]["sample"], found["rows"]["batch_row"]) == (ODD, row), found


def test_a_nan_names_its_sample(loader_of):
    seen = []
    answer = diagnosed(lambda: fit(loader_of(data(torch.nan), late_order()), seen))
    assert_names_the_sample(answer, seen)
    assert f"sample {ODD} of the data set" in command("diagnose").stdout


def test_a_report_knows_data_for_data_however_long_ago_it_came(warm):
    answer = diagnosed(lambda: fit(LOADERS["workers, read ahead"](data(torch.nan), late_order()), []))
    assert answer["mechanism"] == "bad_input"
    assert_report_reproduces()


def test_a_bad_label_names_its_sample(loader_of):
    seen = []
    with pytest.raises(IndexError), gradtape.record(quiet=True):
        fit(loader_of(data(label=3), late_order()), seen)
    assert_names_the_sample(gradtape.open().diagnose(), seen)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_label_names_its_sample_through_a_split(workers):
    seen = []
    with pytest.raises(IndexError), gradtape.record(quiet=True):
        for part in random_split(data(label=3), [200, 200]):
            fit(DataLoader(part, 8, shuffle=True, num_workers=workers), seen)
    assert_names_the_sample(gradtape.open().diagnose(), seen)


def test_lasting_workers_are_followed_after_an_epoch_that_was_left_early():
    seen = []

    def program():
        loader = DataLoader(data(torch.nan), 8, shuffle=True, num_workers=2, persistent_workers=True)
        next(iter(loader))
        fit(loader, seen)

    assert_names_the_sample(diagnosed(program), seen)


def test_batches_that_come_in_any_order_name_no_sample():
    answer = diagnosed(lambda: fit(DataLoader(data(torch.nan), 8, num_workers=2, in_order=False), []))
    assert answer["verdict"] == "nonfinite" and (answer["rows"] or {}).get("sample") is None


def test_a_spike_names_its_sample_and_its_batch_can_be_exported_and_reported(loader_of, warm):
    seen, loader = [], loader_of(samples := data(300.0), late_order())
    answer = diagnosed(lambda: fit(loader, seen, lambda scores, _: scores.square().mean()))
    (spike,) = answer["spikes"]
    assert_names_the_sample(spike, seen)
    assert [it["tensor"] for it in spike["batch"]] == ["f32[8, 4]"]

    for flags in ([], ["--step", spike["step"]]):
        done = command("export", "--format", "safetensors", "--batch", "-o", "batch.safetensors", *flags)
        assert done.returncode == 0, done.stderr
        expected = samples[seen[spike["step"]]][0]
        assert any(tensor.equal(expected) for tensor in load_file("batch.safetensors").values())

    assert ask("report")["ops"] > 0
    (reported,) = ask("diagnose", "bug.tape")["spikes"]
    assert (reported["step"], reported["began"]["line"]) == (spike["step"], spike["began"]["line"])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_with_pinned_batches_replays_with_no_gpu(workers, warm):
    samples = data()
    samples.tensors[0][ODD] = torch.nan
    with pinning():
        answer = diagnosed(lambda: fit(DataLoader(samples, 8, num_workers=workers, pin_memory=True), []))
    assert (answer["step"], answer["file"]) == (ODD // 8, __file__), answer
    assert_replays(reproduced=workers > 0)
    assert_close_on_engine(reproduced=workers > 0)


def test_a_script_pins_no_memory():
    def loss(model, x, step):
        with pinning():
            return model((x - 9 * (step == 2)).pin_memory().add(5).log()).sum()

    diagnosed(lambda: train(loss))
    assert exported_script("run.tape", "--values").endswith("aten.log.default gave NaN")
    assert "pin_memory = " in Path("repro.py").read_text()
