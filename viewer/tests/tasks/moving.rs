//! Getting about in a run.

use crate::runs::{BAD_STEP, Model, Tape, line, sample};
use crate::window::Window;
use egui::{Key, Vec2, pos2, vec2};
use gradtape_debugger::inspect::Replayer;
use gradtape_debugger::replay::Operand;
use gradtape_debugger::{Node, Run};
use gradtape_viewer::Options;

#[test]
fn a_module_opens_in_place_and_the_graph_pans_and_fits() {
    let mut window = Window::open(sample("nan"));
    window.press(Key::F);
    let fitted = window.rect("Open forward");
    window.drag(window.rect("Graph canvas").left_center() + vec2(4.0, 0.0), vec2(60.0, 80.0));
    let moved = window.rect("Open forward");
    assert!((moved.min - fitted.min - vec2(60.0, 80.0)).length() < 1.0, "{fitted:?} {moved:?}");
    window.click("Open forward");
    assert!((window.rect("Close forward").top() - moved.top()).abs() < 1.0);
    window.click("Close forward");
    window.press(Key::Plus);
    window.press(Key::F);
    assert!((window.rect("Open forward").min - fitted.min).length() < 1.0);
}

#[test]
fn a_parameter_is_followed_across_steps() {
    let tape = Tape::healthy(0.1);
    let mut window = Window::open(tape.path());
    assert_eq!(window.selected(), "aten.addmm.default, step 5");
    window.expect("History over 6 steps");
    window.click("From add_");
    assert_eq!(window.selected(), "aten.add_.Tensor, step 4");
    window.press(Key::C);
    assert_eq!(window.selected(), "aten.addmm.default, step 5");
    window.press(Key::ArrowLeft);
    assert_eq!(window.selected(), "aten.addmm.default, step 4");
}

#[test]
fn a_cell_of_the_layers_leads_to_its_op() {
    let tape = Tape::healthy(0.1);
    let mut window = Window::open(tape.path());
    window.press(Key::Num6);
    window.click("Output RMS");
    window.click_at(window.rect("History of encoder").lerp_inside(vec2(2.5 / 6.0, 0.5)));
    assert_eq!(window.selected(), "aten.sqrt.default, step 2");
    window.click("Update / weight");
    window.click_at(window.rect("History of head.bias").lerp_inside(vec2(0.5 / 6.0, 0.5)));
    assert_eq!(window.selected(), "aten.add_.Tensor, step 0");
}

#[test]
fn it_opens_at_a_step_an_op_or_that_op_in_a_step() {
    let tape = Tape::healthy(0.1);
    let run = Run::open(tape.path(), None).unwrap();
    let mut ops = Node::all_in(&run.ranks[0], run.ranks[0].steps.events_in(1).unwrap());
    let root = ops.find(|node| node.base_name() == "sqrt").map(|node| node.id);
    let opened = |step, op| {
        Window::with(Options { trace: Some(tape.path()), step, op, ..Options::default() }, [1600.0, 1200.0]).selected()
    };
    assert_eq!(opened(Some(3), None), "aten.addmm.default, step 3");
    assert_eq!(opened(None, root), "aten.sqrt.default, step 1");
    assert_eq!(opened(Some(4), root), "aten.sqrt.default, step 4");
}

#[test]
fn a_replay_that_was_called_off_goes_on_to_the_recorded_bits() {
    let tape = Tape::healthy(0.1);
    let run = Run::open(tape.path(), None).unwrap();
    let rank = &run.ranks[0];
    let node = Node::all_in(rank, rank.steps.events_in(5).unwrap()).find(|node| node.base_name() == "div").unwrap();
    let mut replayer = Replayer::new(None);
    assert!(replayer.values(&node, Operand::Output(0), &|share| share < 0.5).is_err());
    let resumed = replayer.values(&node, Operand::Output(0), &|share| share >= 0.5).unwrap();
    assert_eq!(resumed.is_exact, Some(true));
}

#[test]
fn each_filter_narrows_the_list() {
    let tape = Tape::with_leak();
    let mut window = Window::open(tape.path());
    window.press(Key::ArrowLeft);
    window.press(Key::Slash);
    let mut found = |filter: &str| {
        window.type_text(filter);
        let names = window.all("Op ").into_iter().map(|text| text.split(' ').nth(3).unwrap().to_owned());
        names.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(found("SIGMOID"), "sigmoid sigmoid_backward");
    assert_eq!(found("module:head op:mm"), "addmm mm mm");
    assert_eq!(found(&format!("line:{}", line("root"))), "sqrt mul div");
    assert_eq!(found(">200KB"), "zeros ones");
    assert_eq!(found(">300KB"), "zeros");
    assert_eq!(found("nothing"), "");
}

#[test]
fn a_run_is_followed_until_it_fails() {
    let (tape, device) = Tape::begin();
    let mut model = Model::new(&device, 0.1).unwrap();
    model.train(0..1, true).unwrap();
    tape.wait_for_steps(1);
    let mut window = Window::open(tape.path());
    window.expect("Follow");
    model.train(1..BAD_STEP, true).unwrap();
    window.run_until(|window| window.selections() == ["aten.addmm.default, step 2"]);
    window.expect("No failure so far");
    model.train(BAD_STEP..BAD_STEP + 1, true).unwrap();
    drop((model, device));
    window.run_until(|window| window.selections() == ["aten.div.Tensor, step 3"] && !window.shows("Follow"));
}

#[test]
fn aimless_clicks_and_keys_break_nothing_in_the_smallest_window() {
    use Key::*;
    let size = Vec2::from(gradtape_viewer::SMALLEST_WINDOW);
    let keys = [ArrowDown, ArrowUp, ArrowLeft, ArrowRight, N, E, B, P, C, Home, End, Backspace, F, Minus, X, T];
    let mut state = 1u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % below
    };
    for name in ["nan", "oom-leak", "oom-peak", "index"] {
        let options = Options { trace: Some(sample(name)), other: Some(sample("healthy")), ..Options::default() };
        let mut window = Window::with(options, size.into());
        for pane in [Num5, Num1, Num2, Num3, Num4] {
            window.press(Escape);
            window.press(pane);
            for _ in 0..3 {
                window.press(keys[random(keys.len())]);
                // Below the toolbar, whose dialogs write files.
                window.click_at(pos2(random(size.x as usize) as f32, 50.0 + random(size.y as usize - 50) as f32));
            }
        }
        window.expect(&format!("{name}.tape"));
    }
}

#[test]
fn the_selected_op_outlasts_a_step_that_lacks_it() {
    let mut window = Window::open(sample("healthy"));
    let op = window.selected();
    window.press(Key::ArrowRight);
    assert_ne!(window.selected().split(',').next(), op.split(',').next());
    window.press(Key::ArrowLeft);
    assert_eq!(window.selected(), op);
}

#[test]
fn the_smallest_window_folds_its_actions_into_a_menu() {
    let options = Options { trace: Some(sample("oom-leak")), other: Some(sample("healthy")), ..Options::default() };
    let mut window = Window::with(options, gradtape_viewer::SMALLEST_WINDOW);
    assert!(window.rect("Diff").right() < window.rect("Menu").left());
    window.press(Key::Num1);
    assert!(window.rect("Views").right() < window.rect("↓").left());
    window.click("Menu");
    window.click("Open…");
    window.expect("Open a trace");
}
