"""What a notebook shows, in a real kernel and in real JupyterLab."""

import copy
import json
import os
import pickle
import secrets
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

from commands import eventually, line_of, recorded
from support import train

SET_UP = """import torch, gradtape
weight = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)"""
CELLS = [
    SET_UP,
    "with gradtape.record('nan.tape'):\n    weight.sqrt().sum().backward()\n    optimizer.step()",
    "%%gradtape 'a b.tape' --max-size 100MB\nkept = torch.ones(2) * 3\nkept.sum().item()",
    "gradtape.open('a b.tape')",
    "gradtape.open('nan.tape').diagnose()",
    "%%gradtape run#2.tape\n\nkept @ torch.ones(3)",
]


@pytest.fixture
def jupyterlab(tmp_path):
    """Its address, with its token."""
    homes = ["IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"]
    token, variables = secrets.token_hex(), os.environ | dict.fromkeys(homes, str(tmp_path / "jupyter"))
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    # These would reach for the network.
    flags += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--expose-app-in-browser"]
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], env=variables) as server:

        def announced():
            assert server.poll() is None
            texts = (it.read_text() for it in Path("jupyter").glob("jpserver-*.json"))
            return next((it for it in texts if it.endswith("}")), None)

        try:
            yield f"{json.loads(eventually(announced))['url']}lab/tree/run.ipynb?token={token}"
        finally:
            server.terminate()


def test_each_cell_shows_its_own_page_in_jupyterlab(browser, jupyterlab):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)), metadata=kernel), "run.ipynb"
    )
    with browser.new_context(viewport={"width": 1200, "height": 6000}) as context:
        page = context.new_page()
        page.set_default_timeout(240_000)
        page.goto(jupyterlab)
        page.wait_for_function("jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        cells = page.locator(".jp-CodeCell")
        nan, magic, trace, diagnosis, error = (cells.nth(at).frame_locator("iframe") for at in range(1, 6))
        for frame in (nan, diagnosis):
            expect(frame.locator(".answer .listing")).to_have_text("In[2]:22weight.sqrt().sum().backward()")
        for frame in (magic, trace):
            expect(frame.locator("h1")).to_have_text("Healthy.")
        expect(cells.nth(2).locator(".jp-OutputArea-executeResult")).to_contain_text("6.0")
        expect(error.locator(".answer .listing")).to_have_text("In[6]:33kept @ torch.ones(3)")
        expect(cells.nth(5).locator("[data-mime-type*=stderr]")).to_contain_text("RuntimeError")

        nan.get_by_role("treeitem", name="backward", expanded=True).click()
        page.keyboard.press("t")
        expect(nan.locator("html")).to_have_attribute("data-theme", "dark")
        expect(nan.get_by_role("treeitem", name="backward", expanded=True)).to_have_count(0)
        expect(diagnosis.get_by_role("treeitem", name="backward", expanded=True)).to_have_count(1)
        assert diagnosis.locator("html").get_attribute("data-theme") is None
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")

    assert Path("run#2.tape").is_dir()
    outputs = [cell.outputs for cell in nbformat.read("run.ipynb", 4).cells]
    for shown in (outputs[1], outputs[4]):
        [output] = [it for it in shown if "data" in it]
        assert "2 | weight.sqrt().sum().backward()" in output.data["text/plain"]
    assert outputs[3][0].data["text/plain"].startswith("<Trace a b.tape, 0 steps, 4 ops>\nHealthy.")


def test_steps_ops_and_tensors_have_short_reprs_and_a_diagnosis_is_still_a_dict():
    def loss_of(model, x, step):
        return model(x).sum() * 0 + torch.tensor([4.0, 1.0, -1.0 if step else 9.0]).sqrt().sum()  # here

    trace = recorded(lambda: train(loss_of, steps=2))
    answer = trace.diagnose()
    op = trace.op(answer["id"])
    assert repr(trace.steps[0]) == "<Step 0, loss 6, gradient norm 0>"
    place = f"step 1 forward, test_notebook.py:{line_of(loss_of)}"
    assert repr(op) == f"<Op {op.id} aten.sqrt.default, {place}, gives f32[3], 1 NaN>"
    assert repr(op.outputs[0]) == "<Tensor f32[3], 1 NaN, 1 to 2, rms 1.581>"
    assert any("parameter 0.weight" in repr(it.inputs) for it in trace.steps[1].ops())
    assert json.loads(json.dumps(answer)) == pickle.loads(pickle.dumps(answer)) == copy.deepcopy(answer) == answer
    assert repr(answer).startswith("{")
