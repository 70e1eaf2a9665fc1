//! Opening and saving, and traces that are not whole.

use crate::runs::{BAD_ELEMENTS, Model, Tape, sample};
use crate::window::Window;
use egui::{Key, Modifiers, vec2};
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_recorder::format::Stream;
use gradtape_recorder::format::chunk::{HEADER_BYTES, Header};
use gradtape_viewer::Options;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SIZE: [f32; 2] = [1280.0, 720.0];

#[test]
fn a_saved_report_has_the_same_diagnosis() {
    let tape = Tape::with_nan();
    let mut window = Window::open(tape.path());
    window.press_with(Modifiers::COMMAND, Key::S);
    window.press(Key::Enter);
    window.expect("A replay of it fails the same way.");
    let report = Run::open(tape.beside("bug.tape"), None).unwrap();
    let place = diagnose(&report, &Question::default()).unwrap().failure.unwrap().place;
    assert!(report.is_report() && place.op.as_deref() == Some("aten.div.Tensor"));
    assert_eq!(Window::open(tape.beside("bug.tape")).selected(), window.selected());
}

#[test]
fn only_a_click_on_replace_saves_over_someones_file_and_never_over_the_open_trace() {
    let tape = Tape::with_nan();
    let file = tape.beside("bug.tape");
    fs::write(&file, "notes").unwrap();
    let mut window = Window::open(tape.path());
    window.press_with(Modifiers::COMMAND, Key::S);
    window.press(Key::Enter);
    assert_eq!(fs::read(&file).unwrap(), b"notes");
    window.click("Replace");
    assert!(Run::open(&file, None).unwrap().is_report());

    let mut window = Window::open(&file);
    window.press_with(Modifiers::COMMAND, Key::S);
    window.click("Replace");
    window.expect("is a report already");
}

#[test]
fn a_saved_tensor_has_its_bad_elements() {
    let tape = Tape::with_nan();
    let mut window = Window::open(tape.path());
    window.press(Key::E);
    window.click("Save…");
    window.type_text("nowhere/tensor.safetensors");
    window.click("Save");
    window.expect("cannot write");
    window.click("Dismiss");
    window.click("Save…");
    window.click("Save");
    window.expect("Saved f32[8, 16]");
    let file = fs::read(tape.beside("tensor.safetensors")).unwrap();
    let tensor = safetensors::SafeTensors::deserialize(&file).unwrap().tensor("tensor").unwrap();
    let values = (0..).zip(tensor.data().as_chunks().0).filter(|(_, bytes)| f32::from_le_bytes(**bytes).is_infinite());
    assert_eq!(tensor.shape(), [8, 16]);
    assert_eq!(Vec::from_iter(values.map(|(at, _)| [at / 16, at % 16])), BAD_ELEMENTS);
}

#[test]
fn with_no_file_it_offers_the_demo_a_dialog_and_what_was_opened_before() {
    let tape = Tape::with_nan();
    let recorded = tape.path();
    let demo = move |trace: &Path| fs::rename(&recorded, trace).map_err(|error| error.to_string());
    let options =
        Options { demo: Some(Arc::new(demo)), settings: Some(tape.beside("viewer.json")), ..Options::default() };
    let mut window = Window::with(options.clone(), SIZE);
    window.click("Try the demo");
    assert_eq!(window.selected(), "aten.div.Tensor, step 3");

    window.press_with(Modifiers::COMMAND, Key::O);
    window.type_text("viewer.json");
    window.press(Key::Enter);
    window.expect("is not a gradtape trace");
    window.press_with(Modifiers::COMMAND, Key::O);
    window.type_text(sample("index").parent().unwrap().to_str().unwrap());
    window.press(Key::Enter);
    window.click("index.tape");
    assert!(window.selected().starts_with("aten.embedding.default"));
    window.click("Light");

    let mut later = Window::with(options, SIZE);
    assert!(!later.0.ctx.global_style().visuals.dark_mode);
    later.click("demo.tape");
    assert_eq!(later.selected(), "aten.div.Tensor, step 3");
}

#[derive(Debug)]
struct Dropped(PathBuf);

impl egui::DroppedFile for Dropped {
    fn path(&self) -> &Path {
        &self.0
    }

    fn bytes(&self) -> Result<Vec<u8>, String> {
        fs::read(&self.0).map_err(|error| error.to_string())
    }
}

#[test]
fn a_dropped_trace_opens_its_diagnosis_copies_and_the_keys_are_listed() {
    let mut window = Window::with(Options::default(), SIZE);
    window.0.input_mut().dropped_files.push(Arc::new(Dropped(sample("index"))));
    window.settle();
    let at = window.rect("Copy").center();
    window.0.hover_at(at);
    window.0.drag_at(at);
    window.0.event(egui::Event::PointerButton {
        pos: at,
        button: egui::PointerButton::Primary,
        pressed: false,
        modifiers: Modifiers::NONE,
    });
    window.0.step();
    let commands = &window.0.output().platform_output.commands;
    let is_answer =
        |it: &_| matches!(it, egui::OutputCommand::CopyText(text) if text.contains("aten.embedding.default"));
    assert!(commands.iter().any(is_answer), "{commands:?}");
    window.press(Key::Questionmark);
    window.expect("Its backward op, or its forward op");
    window.press(Key::Escape);
    assert!(!window.shows("Its backward op, or its forward op"));
}

#[test]
fn a_damaged_trace_shows_what_is_intact() {
    let (tape, device) = Tape::begin();
    let mut model = Model::new(&device, 0.1).unwrap();
    model.train(0..2, true).unwrap();
    // Once they are on the disk, later steps go into other chunks.
    tape.wait_for_steps(2);
    let events = tape.path().join("attempt-0/rank-0/events.000000.chunks");
    let early_bytes = fs::metadata(&events).unwrap().len() as usize;
    model.train(2..4, true).unwrap();
    drop((model, device));
    let (mut bytes, mut at) = (fs::read(&events).unwrap(), 0);
    while at < early_bytes {
        let header = Header::decode(bytes[at..].first_chunk().unwrap()).unwrap();
        bytes[at + HEADER_BYTES] ^= u8::from(header.stream() == Some(Stream::Events));
        at += HEADER_BYTES + header.stored_bytes as usize;
    }
    fs::write(&events, bytes).unwrap();

    let mut window = Window::open(tape.path());
    assert_eq!(window.selected(), "aten.div.Tensor, step 3");
    window.expect("is damaged");
    window.click_at(window.rect("Timeline").lerp_inside(vec2(0.1, 0.5)));
    window.expect("of step 0, but not its ops");
    for pane in [Key::Num2, Key::Num3, Key::Num4, Key::Num1] {
        window.press(pane);
    }
    window.click("Go to step 2");
    assert!(window.selected().ends_with("step 2"));
}
