"""`gradtape export --format html`, in a real browser."""

import base64
import gzip
import json
import os
import re
import socket
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import gradtape
from commands import TRACES, ask, command, line_of, recorded, script
from support import train

MARKUP = "</script><img src=x onerror=alert(1)>"


class Root(nn.Module):
    gate = 1.0

    def forward(self, x):
        return (x.abs() * self.gate).sqrt()  # here


def block(*more):
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), *more)


def fail_at_step_3(blocks=3):
    root = Root()
    model = nn.Sequential(*(block(root) if at == blocks // 2 else block() for at in range(blocks)))

    def loss_of(model, x, step):
        root.gate = -1.0 if step == 3 else 1.0
        gradtape.mark(f"batch {step}")
        return model(x).square().mean()

    return recorded(lambda: train(loss_of, model=model, steps=4))


def box(page, title):
    return page.get_by_role("treeitem").filter(has=page.locator("b", has_text=re.compile(f"^{title}$")))


def inspected(page):
    return int(re.search(r"id (\d+)", page.locator(".inspector > p").first.inner_text())[1])


def is_on_screen(page, locator):
    own, around = locator.bounding_box(), page.locator(".canvas").bounding_box()
    return all(0 <= own[at] - around[at] <= around[size] - own[size] for at, size in [("x", "width"), ("y", "height")])


def test_it_opens_on_the_answer(opened):
    trace = fail_at_step_3()
    page, answer = opened(), trace.diagnose()
    expect(page.locator("h1")).to_have_text(answer["harm"])
    expect(page.locator(".answer .listing")).to_contain_text(f"test_page.py:{line_of(Root.forward)}")
    expect(page.locator(".answer .listing code")).to_have_text(answer["source"].strip())
    expect(page.locator(".explanation")).to_contain_text("sqrt is not defined")
    cause = page.locator(".box:has(.flag)")
    expect(cause).to_have_text(re.compile("sqrt.*NaN.*cause", re.S))
    assert is_on_screen(page, cause) and inspected(page) == answer["id"]
    assert page.locator(".sheet g.lit").count() > 2
    assert page.locator(".names b").all_inner_texts() == ["Loss", "Gradient norm", "Memory"]
    assert page.locator(".layer .tail").all_inner_texts() == [it["name"] for it in ask("layers")["parameters"]]
    assert page.locator(".explorer .foot").count() == 0


def test_modules_open_and_close_and_every_op_can_be_reached(opened):
    fail_at_step_3()
    page, seen = opened(), set()
    page.get_by_role("treeitem", name="forward", expanded=True).click()
    assert page.locator(".box b").all_inner_texts() == ["forward", "backward", "optimizer"]

    def visit(level):
        inside = page.locator(f'.box[aria-level="{level}"]')
        for at in range(inside.count()):
            is_module = inside.nth(at).get_attribute("aria-expanded") is not None
            inside.nth(at).dispatch_event("click")
            if is_module:
                visit(level + 1)
                page.locator(f'.frame > [aria-level="{level}"]').dispatch_event("click")
            else:
                seen.add(inspected(page))

    visit(1)
    assert seen == {op["id"] for op in ask("ops", "--step", 3)["ops"]}


def test_an_op_shows_its_tensors_and_stack_and_leads_on(opened):
    trace = fail_at_step_3()
    page, answer = opened(), trace.diagnose()
    box(page, "mul").click()
    op, inspector = trace.op(inspected(page)), page.locator(".inspector")
    assert op.name == "aten.mul.Tensor"
    least = float(inspector.locator(".tensor dd").first.inner_text())
    assert least <= op.outputs[0].stats.min < least * 0.9
    expect(inspector.locator(".tensor code").first).to_have_text("f32[6, 4]")
    expect(inspector).to_contain_text("in train")
    inspector.get_by_role("button", name="Read by sqrt").click()
    assert inspected(page) == answer["id"]
    page.locator(".path button").last.click()
    assert inspected(page) == answer["path"][-1]["id"] and is_on_screen(page, page.locator("[aria-selected=true]"))


def test_search_finds_what_the_command_finds(opened):
    fail_at_step_3()
    page = opened()
    for words in ["addmm", "op:tanh module:2", f"line:{line_of(Root.forward)}", "LayerNorm f32[6,", "no-such-op"]:
        page.get_by_role("searchbox").fill(words)
        found = page.locator(".found button").evaluate_all("rows => rows.map(row => Number(row.dataset.op))")
        assert found == [op["id"] for op in ask("ops", "run.tape", *words.split(), "--step", 3)["ops"]], words
    expect(page.locator(".found")).to_have_text("No ops")
    page.get_by_role("searchbox").fill("op:tanh_backward")
    page.locator(".found button").last.click()
    expect(page.locator(".box[aria-selected=true] b")).to_have_text("tanh_backward")


def test_charts_tell_of_what_is_under_the_pointer(opened):
    trace = fail_at_step_3()
    page = opened()
    tip = page.locator(".tip")
    width = page.locator(".plots").bounding_box()["width"]
    page.locator(".plots").hover(position={"x": width * 0.3, "y": 20})
    expect(tip).to_contain_text(f"step 1Loss {float(f'{trace.steps[1].passes[0].loss:.1e}'):g}")
    expect(tip).to_contain_text("batch 1")
    page.get_by_role("button", name="Weight RMS").click()
    page.locator(".cells").nth(2).locator("i").first.hover()
    layer = ask("layers")["parameters"][2]
    expect(tip).to_have_text(f"{layer['name']}step 0: {float(format(layer['weight_rms'][0], '.1e')):g}")
    page.locator("h1").hover()
    expect(tip).to_be_hidden()


def test_it_works_by_keyboard(opened):
    answer = fail_at_step_3().diagnose()
    page = opened()
    focused = page.locator(":focus")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    for _ in range(30):
        press("Tab")
        if focused.get_attribute("role") == "treeitem":
            break
    expect(focused).to_contain_text("sqrt")
    press("ArrowUp", "Enter")
    expect(page.locator(".inspector h2")).to_contain_text("mul")
    press("c")
    assert inspected(page) == answer["id"]
    press("ArrowLeft", "ArrowLeft")
    expect(focused).to_have_attribute("aria-expanded", "false")
    press("ArrowRight")
    expect(focused).to_have_attribute("aria-expanded", "true")
    press("End")
    expect(page.locator(".inspector h2")).to_contain_text("mean")
    press("Home", "b")
    expect(page.locator(".inspector h2")).to_contain_text("backward")
    press("/", *"tanh", "ArrowDown", "Enter")
    expect(focused).to_contain_text("tanh")
    width = focused.bounding_box()["width"]
    press("-")
    assert focused.bounding_box()["width"] == pytest.approx(width * 0.8, abs=0.1)
    page.locator(".plots").focus()
    press("Home", "ArrowRight", "ArrowRight")
    expect(page.locator(".tip b")).to_have_text("step 2")
    page.locator(".heat").focus()
    press("ArrowDown")
    expect(page.locator(".tip b")).to_have_text(ask("layers")["parameters"][1]["name"])


@pytest.mark.parametrize(("width", "scheme"), [(700, "light"), (2400, "dark")])
def test_it_fits_the_window_and_follows_the_theme(opened, width, scheme):
    page = opened(TRACES / "oom-leak.tape", width=width, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    backgrounds = {"light": "rgb(243, 245, 249)", "dark": "rgb(14, 16, 22)"}
    expect(page.locator("body")).to_have_css("background-color", backgrounds.pop(scheme))
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", *backgrounds.values())


def test_out_of_memory_opens_on_what_fills_the_peak(opened):
    page, memory = opened(TRACES / "oom-peak.tape"), ask("diagnose", TRACES / "oom-peak.tape")["memory"]
    expect(page.locator(".stage > :first-child h2")).to_have_text("What fills the peak")
    widths = page.locator(".peak i").evaluate_all("bands => bands.map(band => band.offsetWidth)")
    shares = [kind["bytes"] / memory["peak_bytes"] for kind in memory["kinds"]]
    assert [width / sum(widths) for width in widths] == pytest.approx(shares, abs=0.01)
    page.locator(".memory button").first.click()
    assert inspected(page) == memory["lines"][0]["id"]


def test_a_run_that_does_not_learn_opens_on_its_layers_and_a_healthy_one_has_a_page(opened):
    def program():
        model = nn.Sequential(block(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model[1] = nn.Linear(4, 1)
        train(model=model, steps=40, optimizer=lambda _: optimizer)

    recorded(program)
    page = opened()
    expect(page.locator(".bar .pill")).to_have_text("Suspect")
    expect(page.locator(".stage > :first-child .heat")).to_contain_text("1.weightunchanged")
    page = opened(TRACES / "healthy.tape", "--step", 1)
    expect(page.locator("h1")).to_have_text("Healthy.")
    expect(page.locator(".explorer h2").first).to_have_text("Step 1")
    assert page.locator(".lit, .flag").count() == 0


@pytest.mark.parametrize("name", ["torch-ranks", "torch-report", "torch-index", "engine-leak"])
def test_ranks_reports_and_rotated_traces_have_pages(opened, name):
    trace = TRACES / f"format-1/{name}.tape"
    expect(opened(trace).locator("h1")).to_have_text(ask("diagnose", trace)["harm"])


def test_of_a_large_step_it_holds_what_is_near_the_failure_and_says_so(opened):
    answer = fail_at_step_3(blocks=700).diagnose()
    page = opened()
    expect(page.locator(".explorer .foot")).to_contain_text(re.compile(r"holds [\d,]+ of the graph's [\d,]+ ops"))
    assert inspected(page) == answer["id"]
    page.locator(".path button").last.click()
    assert inspected(page) == answer["path"][-1]["id"]
    expect(page.locator(".layers .foot")).to_contain_text("of 2,800")
    page.get_by_role("button", name="Close forward").click()
    box(page, "optimizer").click()
    left_out = page.locator(".box[aria-disabled]").first
    left_out.dispatch_event("click")
    expect(left_out).to_have_attribute("aria-expanded", "false")


def test_a_path_into_the_next_step_says_where_it_goes_on_and_a_lone_number_off_it_is_not_told(opened):
    carried = []

    def loss_of(model, x, step):
        carried.append(torch.full((1,), 1.0 - step).sqrt())
        return model(x).sum() * carried[step - 1] + torch.tensor([57]).float() * 0

    answer = recorded(lambda: train(loss_of, steps=4)).diagnose()
    page = opened()
    assert "57" not in texts_and_numbers()[0] and "-1" in texts_and_numbers()[0]
    expect(page.locator(".explorer .foot")).to_contain_text("goes on in step 3")
    page = opened("run.tape", *page.locator(".explorer .foot code").inner_text().split()[-2:])
    page.locator(".path button").last.click()
    assert inspected(page) == answer["path"][-1]["id"]


def test_markup_stays_text(opened, warm):
    program = f"""
        import torch, gradtape

        model = torch.nn.ModuleDict({{{MARKUP!r}: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))}})
        model.forward = lambda x: next(model.children())(x)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            gradtape.mark({MARKUP!r} + "<!--\\u202e")
            model(torch.ones(2)).abs().mul(1 - step).sqrt().sum().backward()  # {MARKUP}
            optimizer.step()
    """
    command("record", script(program))
    page = opened()
    expect(page.locator(".answer .listing")).to_contain_text(MARKUP)
    expect(page.locator(".heat")).to_contain_text(MARKUP)
    expect(page.locator(".canvas")).to_contain_text(MARKUP)
    page.locator(".plots").focus()
    page.keyboard.press("Home")
    expect(page.locator(".tip")).to_contain_text(MARKUP + "<!--\\u{202e}")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 3


def texts_and_numbers():
    texts, numbers = re.findall(r'id="(?:texts|numbers)">([^<]*)', Path("run.html").read_text(encoding="utf-8"))
    return json.loads(texts), gzip.decompress(base64.b64decode(numbers)).decode()


def test_it_discloses_what_a_report_does_and_all_its_text_is_plain(tmp_path, warm):
    folder, host = tmp_path / "home/kim/secret_project", socket.gethostname()
    folder.mkdir(parents=True)
    program = f"""
        import torch, gradtape

        def main(patient):
            gradtape.mark("on {host} from tcp://10.1.2.3:5/x in /Users/kim/data, tensor([4321.5])")
            salaries = torch.full((9000, 2), 1234.5 * 2)
            salaries[7777, 1] = 1234.5 * 60
            model = torch.nn.Linear(2, 1).half()
            optimizer = torch.optim.SGD(model.parameters(), lr=0)
            for batch in torch.utils.data.DataLoader(salaries, 1000):
                model(batch.half()).float().mean().backward()
                optimizer.step()

        main(patient="Jane Roe")
    """
    command(
        "record", script(program, folder / "train.py"), "--cohort=x12", env=os.environ | {"MASTER_ADDR": "lynx-b07"}
    )
    secrets = ["74070", "2469", "7777", "secret_project"]
    exact = command("diagnose").stdout
    assert all(secret in exact for secret in secrets), exact
    assert command("export", "--format", "html", "-o", "run.html").returncode == 0
    texts, numbers = texts_and_numbers()
    told = "\n".join(texts)
    assert "75000" in told and "65504" in told and "model(batch.half())" in told
    secrets += ["kim", "Jane", "cohort", "lynx", "10.1.2.3", "4321", str(tmp_path), *[host] * (len(host) > 4)]
    assert [secret for secret in secrets if secret in told] == []
    assert all(string.isdigit() or is_key for string, is_key in re.findall(r'"([^"]*)"(:?)', numbers))


def test_a_page_replaces_only_a_page_and_takes_only_its_own_flags():
    export = ["export", TRACES / "nan.tape", "--format", "html", "-o", "run.html"]
    assert [command(*export).returncode for _ in range(2)] == [0, 0]
    for flags, words in [
        (["--values"], "does not go with"),
        (["--step", 999], "ended before"),
        (["--op", 0], "no op 0"),
    ]:
        assert words in command(*export, *flags).stderr
    Path("run.html").write_text("mine")
    assert command(*export).returncode == 2 and Path("run.html").read_text() == "mine"
