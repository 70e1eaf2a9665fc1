//! `gradtape train` and `gradtape demo`, run as a user would.

use serde_json::Value;
use std::path::Path;
use std::process::{Command, Output};
use tempfile::{TempDir, tempdir};

/// Each model at a size that the portable kernels get through quickly, with the digest of its third step.
///
/// A digest changes with the model, its data, or any op's bits. If it is the kernels' doing, raise `KERNELS_VERSION`.
const FROZEN: [(&str, &str); 9] = [
    ("gpt --width 32 --batch 2 --length 24 --dropout 0.1", "acb89de0b2cb3a4b"),
    ("gpt --width 32 --batch 2 --length 24 --dtype f16", "c621bcfe2048e50e"),
    ("gpt --width 32 --batch 2 --length 24 --dtype bf16 --create-graph", "ff26e345056a9835"),
    ("gpt --width 32 --batch 2 --length 24 --dtype f64", "bfcc7dd6da1100f1"),
    ("gpt --width 128 --batch 4 --layers 1", "ffe623d243223c4a"),
    ("lstm --length 8", "7734d06489627e94"),
    ("gru --length 8", "5330f0bca9c1aa69"),
    ("gcn --learn-edges --members 100", "4b17a74cbf2a3be9"),
    ("vae", "bd8102e3dc8a614f"),
];

fn gradtape(folder: &Path, words: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gradtape"));
    // With no PATH there is no Python.
    command.args(words.split_whitespace()).current_dir(folder).env("PATH", "").env_remove("GRADTAPE_RECORD");
    command.output().unwrap()
}

fn ask(folder: &Path, words: &str, exit_code: i32) -> Value {
    let done = gradtape(folder, &format!("{words} --json"));
    assert_eq!(done.status.code(), Some(exit_code), "{words}: {}", String::from_utf8_lossy(&done.stderr));
    serde_json::from_slice(&done.stdout).unwrap()
}

fn losses(report: &Value) -> Vec<f64> {
    report["losses"].as_array().unwrap().iter().map(|loss| loss.as_f64().unwrap()).collect()
}

fn trained(words: &str) -> Vec<f64> {
    losses(&ask(tempdir().unwrap().path(), &format!("train {words}"), 0))
}

/// The folder with the trace of a run that fails, and its diagnosis.
fn failed(words: &str) -> (TempDir, Value) {
    let folder = tempdir().unwrap();
    ask(folder.path(), &format!("train {words} --record run.tape"), 2);
    let (diagnosis, replay) = (ask(folder.path(), "diagnose", 1), ask(folder.path(), "replay", 0));
    assert_eq!((&replay["result"], &replay["reproduced"]), (&"identical".into(), &true.into()), "{replay}");
    (folder, diagnosis)
}

#[test]
fn every_model_learns_with_no_other_argument() {
    for model in ["gpt", "lstm", "gru", "gcn", "vae"] {
        let losses = trained(model);
        let at_the_end = losses[losses.len() - 10..].iter().sum::<f64>() / 10.0;
        assert!(at_the_end < losses[0] / 3.0, "{model} went from {} to {at_the_end}", losses[0]);
    }
}

#[test]
fn every_thread_count_and_instruction_set_gives_the_frozen_bits() {
    let levels = gradtape_kernels::Simd::available().into_iter().map(|level| format!("--threads 1 --simd {level:?}"));
    let settings: Vec<String> = levels.chain(["--threads 2".to_owned()]).collect();
    for (model, frozen) in FROZEN {
        for setting in &settings {
            let folder = tempdir().unwrap();
            ask(folder.path(), &format!("train {model} --steps 3 {setting} --record run.tape"), 0);
            let replay = ask(folder.path(), "replay --step 2", 0);
            let found = ["result", "backend", "digest"].map(|key| replay[key].as_str().unwrap());
            assert_eq!(found, ["identical", "engine", frozen], "{model} {setting}");
            assert_eq!(ask(folder.path(), "diagnose", 0)["verdict"], "healthy");
        }
    }
}

#[test]
fn recording_changes_no_loss_and_a_seed_does() {
    let plain = trained("lstm --steps 5");
    assert_eq!(trained("lstm --steps 5 --record run.tape"), plain);
    assert_ne!(trained("lstm --steps 5 --seed 1"), plain);
}

#[test]
fn gradients_are_nan_only_in_f16_with_create_graph() {
    for flags in ["--dtype f16", "--create-graph", "--dtype bf16 --create-graph"] {
        let losses = trained(&format!("gpt --steps 30 {flags}"));
        assert!(losses[29] < 0.7 * losses[0], "{flags}: {losses:?}");
    }
    let (_folder, diagnosis) = failed("gpt --dtype f16 --create-graph");
    let found = ["verdict", "phase", "op"].map(|key| diagnosis[key].as_str().unwrap());
    assert_eq!(found, ["nonfinite", "backward", "aten.mm.default"]);
    assert_eq!(diagnosis["output"]["dtype"], "f16");
    assert!(diagnosis["source"].as_str().unwrap().contains(".linear("), "{diagnosis}");
}

#[test]
fn a_gcn_fits_forward_and_runs_out_of_memory_in_backward() {
    trained("gcn --memory-limit 48MiB --steps 3");
    trained("gcn --learn-edges --memory-limit 64MiB --steps 3");
    let (_folder, diagnosis) = failed("gcn --learn-edges --memory-limit 48MiB");
    assert_eq!(["phase", "module"].map(|key| diagnosis[key].as_str().unwrap()), ["backward", "first"]);
    assert_eq!(["verdict", "cause"].map(|key| diagnosis[key].as_str().unwrap()), ["oom", "peak"]);
    assert_eq!(diagnosis["memory"]["remedies"], serde_json::json!([]), "the whole graph is no batch");
}

#[test]
fn a_larger_gcn_has_room_only_in_pieces() {
    let (folder, diagnosis) = failed("gcn --learn-edges --members 3000 --edges 6 --width 10 --memory-limit 70MiB");
    assert_eq!(diagnosis["cause"], "fragmentation");
    let bytes = |pointer: &str| diagnosis["memory"].pointer(pointer).unwrap().as_u64().unwrap();
    let requested = bytes("/requested_bytes");
    assert!(bytes("/fragmentation/largest_free_bytes") < requested && requested < bytes("/fragmentation/free_bytes"));
    assert!(diagnosis["holders"][0]["source"].as_str().unwrap().contains("Graph::normalized"), "{diagnosis}");
    assert_eq!(ask(folder.path(), "replay --memory-limit 90MiB", 0)["reproduced"], false);
    assert_eq!(ask(folder.path(), "replay --memory-limit 40MiB", 1)["memory"]["refused"]["phase"], "forward");
}

#[test]
fn a_vae_that_keeps_its_loss_fails_on_a_shorter_sequence() {
    trained("vae --memory-limit 6MiB --steps 30");
    let (_folder, diagnosis) = failed("vae --keep-loss --memory-limit 6MiB");
    // In the first epoch, of 9 steps, each sequence is shorter than the one before.
    assert!((2..9).contains(&diagnosis["step"].as_u64().unwrap()), "{diagnosis}");
    assert_eq!(["verdict", "cause"].map(|key| diagnosis[key].as_str().unwrap()), ["oom", "leak"]);
    let source = diagnosis["holders"][0]["source"].as_str().unwrap();
    assert_eq!(source.trim(), "self.held_out_total = self.held_out_total.add(held_out)?;");
}

#[test]
fn a_position_past_the_context_names_its_table() {
    let (_folder, diagnosis) = failed("gpt --context 32");
    assert_eq!(
        ["op", "module"].map(|key| diagnosis[key].as_str().unwrap()),
        ["aten.embedding.default", "transformer.wpe"]
    );
}

#[test]
fn the_demo_needs_nothing_and_can_run_twice() {
    let folder = tempdir().unwrap();
    for _ in 0..2 {
        let done = gradtape(folder.path(), "demo");
        let text = String::from_utf8(done.stdout).unwrap();
        assert!(done.status.success(), "{text}{}", String::from_utf8_lossy(&done.stderr));
        assert!(["loss NaN", "overflows f16", "dentical"].iter().all(|part| text.contains(part)), "{text}");
        assert!(!text.contains("Other failures"), "its five overflows are one failure: {text}");
    }
}

#[test]
fn the_sample_traces_give_their_answers() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../traces");
    assert_eq!(ask(&samples, "diagnose healthy.tape", 0)["verdict"], "healthy");
    for (name, op) in [("nan", "_to_copy"), ("oom-peak", "mul"), ("oom-leak", "addmm"), ("index", "embedding")] {
        let diagnosis = ask(&samples, &format!("diagnose {name}.tape"), 1);
        assert!(diagnosis["op"].as_str().unwrap().starts_with(&format!("aten.{op}")), "{diagnosis}");
        assert_eq!(ask(&samples, &format!("replay {name}.tape"), 0)["reproduced"], true, "{name}");
    }
}

#[test]
fn mistakes_are_told_and_nothing_panics() {
    let folder = tempdir().unwrap();
    std::fs::write(folder.path().join("empty.txt"), "").unwrap();
    std::fs::write(folder.path().join("config.json"), r#"{"model_type": "llama"}"#).unwrap();
    let mistakes = [
        ("gpt --data missing.txt", "missing.txt"),
        ("gpt --data missing.txt --record run.tape", "missing.txt"),
        ("gpt --data empty.txt", "too little text"),
        ("gpt --weights empty.txt", "takes a folder"),
        ("gpt --weights .", "\"llama\""),
        ("gpt --heads 5", "5 heads"),
        ("gpt --width 0", "from 1 to"),
        ("gpt --width 16777216 --memory-limit 1GB", "out of memory"),
        ("gru --lr nan", "a number"),
        ("gru --lr 1e38", "training stopped"),
        ("gru --save missing/weights.safetensors", "cannot write missing/weights.safetensors"),
        ("gru --save weights.safetensors/", "that names a folder"),
        ("gpt --dtype f16 --create-graph --steps 1 --save weights.safetensors", "nothing is saved"),
        ("gcn --memory-limit lots", "8GiB"),
        ("gcn --record empty.txt", "empty.txt"),
        ("vae --device tpu", "tpu"),
    ];
    for (words, cause) in mistakes {
        let done = gradtape(folder.path(), &format!("train {words}"));
        let said = String::from_utf8(done.stderr).unwrap();
        assert!(done.status.code() == Some(2) && said.contains(cause), "{words}: {said}");
    }
}
