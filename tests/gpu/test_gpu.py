"""The GPU code with no GPU: OpenCL on PoCL and Oclgrind, and CUDA on a stand-in for the driver."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import gradtape
from commands import TRACES, ask, command
from devices import DEVICES, fake_cuda, oclgrind, pocl, primitives

GPT = "gpt --width 8 --heads 2 --layers 1 --batch 2 --length 4"
MODELS = [
    f"{GPT} --dropout 0.1",
    f"{GPT} --dtype f16",
    f"{GPT} --dtype bf16 --create-graph",
    "lstm --width 4 --batch 2 --length 3",
    "gru --width 4 --batch 2 --length 3",
    "gcn --learn-edges --members 4 --edges 2 --width 4",
    "vae --width 4 --batch 2 --length 4",
]
# These have a fixed size, of millions of elements. That is too much for Oclgrind.
HEAVY = ["large", "several_pieces", "three_levels", "all_lengths", "every_narrow", "ragged_edge"]


def run_primitives(env, *arguments, rounds, wrapper=()):
    env = env | {"GRADTAPE_TEST_ROUNDS": str(rounds)}
    done = subprocess.run([*wrapper, primitives(), *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return int(re.search(r"(\d+) passed", done.stdout)[1])


def train(model, device, env, steps=2):
    words = [*model.split(), "--steps", steps, "--device", device, "--record", "run.tape", "--json"]
    return command("train", *words, env=env)


def listed(env):
    survey = ask("devices", env=env)
    return {device["name"]: device for device in survey["devices"]} | {gap["api"]: gap for gap in survey["missing"]}


@pytest.fixture
def whole(request):
    return request.config.getoption("--full")


def test_primitives_on_pocl(whole):
    assert run_primitives(pocl(), rounds=1 if whole else 0.25) > 30


def test_primitives_on_the_stand_in(whole):
    assert run_primitives(fake_cuda(), rounds=1 if whole else 0.25) > 30


def test_oclgrind_finds_no_race_and_no_stray_access(whole):
    assert "Oclgrind" in listed_model_under_oclgrind()
    # It cannot run all that its own optimiser makes.
    wrapper = [
        "oclgrind",
        "--build-options",
        "-cl-opt-disable",
        "--data-races",
        "--uniform-writes",
        "--log",
        "found.log",
    ]
    chosen = [f"--skip={name}" for name in HEAVY] if whole else ["self_test"]
    assert run_primitives(oclgrind(), *chosen, "--test-threads=1", rounds=0.02, wrapper=wrapper) > 0
    assert Path("found.log").read_text() == ""


def listed_model_under_oclgrind():
    """The wrapper alone would leave the kernels on another driver, and check nothing."""
    return command("train", "vae", "--device", "opencl:9", env=oclgrind()).stderr


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_a_model_has_the_same_bits_on_both(model, device):
    env, digests = DEVICES[device](), set()
    for recorded_on, replayed_on in [("cpu", device), (device, "cpu")]:
        assert (done := train(model, recorded_on, env)).returncode == 0, done.stderr
        replay = ask("replay", "--step", 1, "--device", replayed_on, env=env)
        assert (replay["result"], replay["device"], replay["substituted"]) == ("identical", replayed_on, 0), replay
        digests.add(replay["digest"])
    assert len(digests) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sample", ["nan", "index"])
def test_a_stored_failure_happens_again(sample, device):
    replay = ask("replay", TRACES / f"{sample}.tape", "--device", device, env=DEVICES[device]())
    assert (replay["result"], replay["reproduced"]) == ("identical", True), replay


def assert_refused(name, env):
    """Returns what is listed."""
    found = listed(env)
    assert "other bits than the CPU" in found[name]["refused"] or "statistics" in found[name]["refused"], found
    done = train("vae", name, env)
    assert done.returncode == 2 and f"{name} ({found[name]['model']}) is refused" in done.stderr, done.stderr
    return found


def test_a_device_with_relaxed_arithmetic_is_refused():
    assert_refused("opencl:0", pocl(POCL_EXTRA_BUILD_FLAGS="-cl-fast-relaxed-math"))


def test_of_two_devices_only_the_one_that_rounds_differently_is_refused():
    assert assert_refused("cuda:1", fake_cuda(devices=2, unfused_device=1))["cuda:0"]["refused"] is None


def test_without_f64_all_else_works():
    env = pocl(GRADTAPE_OPENCL_WITHOUT_F64="1")
    assert train(GPT, "opencl:0", env).returncode == 0
    assert ask("replay")["result"] == "identical"
    assert "opencl:0 does not compute with f64" in train(f"{GPT} --dtype f64", "opencl:0", env).stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"devices": 0}, "finds no GPU"), ({"init_error": 803}, "restart the machine"), ({"init_error": 12345}, "12345")],
)
def test_a_driver_that_cannot_start_says_why(settings, words):
    assert words in listed(fake_cuda(**settings))["cuda"]["reason"]
    done = train("vae", "cuda", fake_cuda(**settings))
    assert done.returncode == 2 and words in done.stderr, done.stderr


def test_no_driver_is_no_panic(tmp_path):
    env = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    assert listed(env).keys() == {"cpu", "cuda", "opencl"}
    for device in ["cuda:0", "OpenCL", "cuda:x"]:
        done = train("vae", device, env)
        assert done.returncode == 2 and f"there is no device {device}" in done.stderr, done.stderr


def test_a_full_card_is_out_of_memory_and_no_fault():
    done = train("gcn --width 512", "cuda:0", fake_cuda(memory=24 << 20))
    assert done.returncode == 2 and ask("diagnose")["memory"]["device"] == "cuda:0", done.stderr


@pytest.fixture
def a_product():
    """A matrix product in the middle of step 2, and the launch that computes it."""
    assert train(GPT, "cuda:0", fake_cuda(log="calls.log"), steps=3).returncode == 0
    products = Path("calls.log").read_text().count(" small_product ")
    ops = [op for op in gradtape.open().steps[2].ops() if op.name.split(".")[1].endswith("mm")]
    return ops[3], f"small_product:{products - len(ops) + 4}"


@pytest.mark.parametrize(("how", "code"), [("fault", 700), ("fault", 12345), ("refuse", 701)])
def test_the_launch_that_was_made_to_fail_is_named(how, code, a_product):
    (guilty, launch), sticky = a_product, how == "fault"
    done = train(GPT, "cuda:0", fake_cuda(**{how: f"{code}@{launch}"}, sticky="true", lag=300), steps=3)
    diagnosis = ask("diagnose")
    assert done.returncode == 2 and ask("info")["complete"]
    found = [diagnosis[key] for key in ("verdict", "step", "op", "module", "line")]
    assert found == ["error", 2, guilty.name, guilty.module, guilty.line], diagnosis
    assert f"CUDA error {code}" in diagnosis["explanation"] and ("must restart" in diagnosis["explanation"]) == sticky
    assert all(given["stats"] for given in diagnosis["inputs"]), diagnosis["inputs"]
    assert ask("replay", "--step", 1)["result"] == "identical"


def test_a_late_error_that_does_not_stick_gets_a_window_of_ops(a_product):
    guilty, launch = a_product
    env = fake_cuda(fault=f"701@{launch}", sticky="false")
    assert train(GPT, "cuda:0", env, steps=3).returncode == 2
    first_step = re.search(r"one of the \d+ ops from .*, step (\d)", ask("diagnose")["explanation"])[1]
    assert int(first_step) in (1, 2)
    assert train(GPT, "cuda:0", env | {"CUDA_LAUNCH_BLOCKING": "1"}, steps=3).returncode == 2
    assert [ask("diagnose")[key] for key in ("step", "op", "line")] == [2, guilty.name, guilty.line]


def test_recording_adds_one_wait_to_a_step():
    def waits(steps, *more):
        log = Path(f"{steps}{len(more)}.log")
        command("train", *GPT.split(), "--steps", steps, "--device", "cuda:0", *more, env=fake_cuda(log=log))
        return log.read_text().splitlines().count("wait")

    recorded, plain = waits(4, "--record", "run.tape") - waits(2, "--record", "run.tape"), waits(4) - waits(2)
    assert 0 < plain <= recorded <= plain + 2


def test_what_nvml_saw_is_in_the_trace_and_the_diagnosis():
    source, env = Path(__file__).parents[1] / "fake_cuda/nvml.c", fake_cuda(fault="700@small_product:20")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", source], check=True)
    env["LD_LIBRARY_PATH"] += f":{Path.cwd()}"
    assert train(GPT, "cuda:0", env).returncode == 2
    found = {name.removeprefix("cuda:0."): value for name, value in ask("info")["environment"].items()}
    expected = {"driver_version": "570.1", "ecc_corrected": "17", "ecc_uncorrected": "4", "xids": "48", "celsius": "91"}
    assert found.items() >= (expected | {"throttling": "hw_thermal_slowdown"}).items(), found
    diagnosis = ask("diagnose")
    assert "Xid 48" in diagnosis["explanation"] and "rose by 1" in diagnosis["explanation"], diagnosis["explanation"]


def test_a_flipped_bit_shows_in_replay():
    assert train(GPT, "cuda:0", fake_cuda(log="calls.log")).returncode == 0
    products = Path("calls.log").read_text().count(" small_product ")
    assert train(GPT, "cuda:0", fake_cuda(flip=f"3@small_product:{products}")).returncode == 0
    replay = ask("replay", "--step", 1)
    assert replay["result"] == "diverged" and replay["first_difference"]["op"].endswith("mm.default"), replay


def test_the_full_check_passes_and_can_fail():
    done = command("devices", "--check", "--device", "cuda:0", env=fake_cuda())
    assert done.returncode == 0 and done.stdout.count("\nok ") == 13 and "CUDA error 700" in done.stdout, done.stdout
    done = command("devices", "--check", "--device", "cuda:0", env=fake_cuda(unfused_device=0))
    assert done.returncode == 1 and "FAILED" in done.stdout, done.stdout
