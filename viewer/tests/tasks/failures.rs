//! Finding out what went wrong.

use crate::runs::{BAD_ELEMENTS, BAD_STEP, Tape, line, sample};
use crate::window::Window;
use egui::{Key, Modifiers, vec2};
use gradtape_viewer::Options;

const CAUSE: &str = "aten.div.Tensor, step 3";

#[test]
fn it_opens_on_the_guilty_node() {
    let tape = Tape::with_nan();
    let window = Window::open(tape.path());
    assert_eq!(window.selected(), CAUSE);
    window.expect(&format!("applied at step {BAD_STEP}"));
    window.expect("The derivative of sqrt");
    assert!(window.rect("Graph canvas").contains_rect(window.rect("Node div")));
    assert!(window.shows("Close encoder") && window.shows("Open forward"), "only the failure's modules are open");
}

#[test]
fn from_the_harm_to_the_nans_origin_and_its_bad_elements() {
    let tape = Tape::with_nan();
    let mut window = Window::open(tape.path());
    window.press(Key::End);
    window.expect("◆ optimizer");
    for _ in 0..12 {
        if window.selected() != CAUSE {
            window.press(Key::P);
        }
    }
    assert_eq!(window.selected(), CAUSE);

    window.click("element [");
    window.expect("The recorded bits");
    let [first, second] = BAD_ELEMENTS.map(|element| format!("{element:?} = "));
    assert!(window.all(&first)[0].ends_with("Inf"));
    window.click("Next bad →");
    assert!(window.all(&second)[0].ends_with("Inf") && window.all(&first).is_empty());
    window.press(Key::E);
    window.expect(&first);

    // The divisor is 0 just there.
    window.click("other [8, 16]");
    let map = window.rect("Heat map");
    window.click_at(map.lerp_inside(vec2(11.5 / 16.0, 5.5 / 8.0)));
    assert_eq!(window.all(&second), [format!("{second}0")]);
}

#[test]
fn from_a_backward_op_to_its_source_line_and_back() {
    let tape = Tape::healthy(0.1);
    let mut window = Window::open(tape.path());
    window.expect("Healthy.");
    window.press(Key::Slash);
    window.type_text("op:div");
    let found = window.all("Op ");
    assert_eq!(found.len(), 1, "{found:?}");
    window.click(&found[0]);
    window.expect("▲ backward");
    window.expect("SOURCE OF ITS FORWARD OP");
    assert_eq!(window.all("›"), [format!("›{:>4}", line("root"))]);
    window.expect("squared.sqrt() // root");

    window.press(Key::B);
    assert_eq!(window.selected(), "aten.sqrt.default, step 5");
    assert_eq!(window.all("›"), [format!("›{:>4}", line("root"))]);
    assert!(window.rect("Graph canvas").contains_rect(window.rect("Node sqrt")));
    window.press(Key::B);
    window.expect("▲ backward");
    window.press(Key::Backspace);
    assert_eq!(window.selected(), "aten.sqrt.default, step 5");
}

#[test]
fn a_leaks_holder_is_found_by_line_and_by_block() {
    let tape = Tape::with_leak();
    let mut window = Window::open(tape.path());
    let marked = |marker| [format!("›{:>4}", line(marker))];
    assert_eq!(window.all("›"), marked("innocent"));
    let holder = format!("runs.rs:{}", line("leak"));
    window.expect(&format!("The tensor that is kept: {holder}"));
    let largest = window.all("runs.rs:").remove(0);
    assert!(largest.starts_with(&format!("{holder} holds 5.")), "{largest}");
    window.click(&largest);
    assert_eq!(window.all("›"), marked("leak"));

    window.press(Key::Home);
    assert_eq!(window.all("›"), marked("innocent"));
    window.click_at(window.rect("Segment 1").lerp_inside(vec2(0.3, 0.5)));
    assert_eq!(window.all("›"), marked("leak"));
    assert!(window.selected().starts_with("aten.ones.default"));
}

#[test]
fn the_next_non_finite_op_is_sought_through_the_steps() {
    let tape = Tape::with_nan();
    let mut window = Window::open(tape.path());
    window.click_at(window.rect("Timeline").lerp_inside(vec2(0.3, 0.5)));
    assert_eq!(window.selected(), "aten.div.Tensor, step 1");
    window.press_with(Modifiers::SHIFT, Key::N);
    window.expect("No earlier op gave a NaN or an Inf.");
    window.press(Key::N);
    assert_eq!(window.selected(), CAUSE);
    window.click("Only non-finite");
    assert!(window.all("Op ")[0].contains("backward div"));
    window.press(Key::ArrowDown);
    window.expect("2\u{a0}NaN");
}

#[test]
fn a_spike_leads_to_its_step() {
    let tape = Tape::with_spike();
    let mut window = Window::open(tape.path());
    window.expect("Step 60: ");
    window.click("Grew first in");
    assert!(window.selected().ends_with("step 60"), "{}", window.selected());
}

#[test]
fn an_error_leads_to_its_op_and_the_environment_is_there() {
    let mut window = Window::open(sample("index"));
    let guilty = window.selected();
    assert!(guilty.starts_with("aten.embedding.default"));
    window.press(Key::ArrowUp);
    assert_ne!(window.selected(), guilty);
    window.press(Key::Num4);
    window.expect("is out of bounds for size 12");
    window.expect("engine.kernels");
    window.click("Go to where it was raised");
    assert_eq!(window.selected(), guilty);
}

#[test]
fn two_runs_stand_side_by_side_where_they_part() {
    let [a, b] = [0.1, 0.2].map(Tape::healthy);
    let options = Options { trace: Some(a.path()), other: Some(b.path()), ..Options::default() };
    let mut window = Window::with(options, [1600.0, 1200.0]);
    window.expect("The runs part at step 0, optimizer.");
    assert_eq!(window.selections(), ["aten.add_.Tensor, step 0"; 2]);
    assert_eq!(window.all("-0.").into_iter().filter(|text| text.len() == 4).collect::<Vec<_>>(), ["-0.1", "-0.2"]);
    window.expect(&format!("{}{}run.tape", b.0.path().file_name().unwrap().display(), std::path::MAIN_SEPARATOR));
    window.press(Key::ArrowRight);
    assert_eq!(window.selections(), ["aten.add_.Tensor, step 1"; 2]);
    window.press(Key::Home);
    assert_eq!(window.selections(), ["aten.add_.Tensor, step 0"; 2]);
}
