//! The viewer with no display, and a user's hands. Things are found by the names that a screen reader would give.

use egui::{Key, Modifiers, Pos2, Rect, Vec2};
use egui_kittest::Harness;
use egui_kittest::kittest::{NodeT, Queryable};
use gradtape_viewer::{Options, Viewer};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(240);
const LONGEST_NAP: Duration = Duration::from_millis(200);

/// The viewer, and its wishes for a new frame.
pub struct Window(pub Harness<'static, Viewer>, Receiver<()>);

impl Window {
    pub fn starting(options: Options, size: [f32; 2]) -> Window {
        let builder = Harness::builder().with_size(size).with_step_dt(0.1);
        let (wish, wishes) = channel();
        let builder = builder.with_context_setup(|context| {
            context.set_request_repaint_callback(move |asked| _ = asked.delay.is_zero().then(|| wish.send(())));
        });
        Window(builder.build_ui_state(|ui, viewer| viewer.show(ui), Viewer::new(options)), wishes)
    }

    pub fn with(options: Options, size: [f32; 2]) -> Window {
        let mut window = Window::starting(options, size);
        window.settle();
        window
    }

    pub fn open(trace: impl AsRef<Path>) -> Window {
        Window::with(Options { trace: Some(trace.as_ref().to_owned()), ..Options::default() }, [1600.0, 1200.0])
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&Window) -> bool) {
        let start = Instant::now();
        self.0.step();
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE, "it never came: {:#?}", self.texts());
            // As in a real window, a frame is drawn when one is asked for.
            if self.0.state().is_busy() {
                let _ = self.1.recv_timeout(LONGEST_NAP);
            }
            self.1.try_iter().for_each(drop);
            self.0.step();
        }
    }

    /// Until two frames in a row lack nothing.
    #[track_caller]
    pub fn settle(&mut self) {
        let mut was_busy = true;
        self.run_until(|window| !(std::mem::replace(&mut was_busy, window.0.state().is_busy()) || was_busy));
        assert!(!self.shows("A bug in gradtape"));
    }

    /// From the top of the window down.
    fn named(&self) -> Vec<(String, Rect)> {
        let nodes = self.0.query_all_by(|node| node.bounding_box().is_some() && node.role() != egui::Role::TextRun);
        let named = nodes.filter_map(|node| Some((node.accesskit_node().label().or(node.value())?, node.rect())));
        let mut named: Vec<_> = named.collect();
        named.sort_by_key(|(_, rect)| (rect.top() as i32, rect.left() as i32));
        named
    }

    pub fn texts(&self) -> Vec<String> {
        self.named().into_iter().map(|(text, _)| text).collect()
    }

    pub fn all(&self, start: &str) -> Vec<String> {
        self.texts().into_iter().filter(|text| text.starts_with(start)).collect()
    }

    pub fn shows(&self, part: &str) -> bool {
        self.texts().iter().any(|text| text.contains(part))
    }

    #[track_caller]
    pub fn expect(&self, part: &str) {
        assert!(self.shows(part), "no {part:?} among {:#?}", self.texts());
    }

    /// Of what has this name, or else of the first whose name begins with it.
    #[track_caller]
    pub fn rect(&self, name: &str) -> Rect {
        let found = self.named().into_iter().filter(|(text, _)| text.starts_with(name));
        let Some((_, rect)) = found.min_by_key(|(text, _)| text != name) else {
            panic!("no {name:?} among {:#?}", self.texts());
        };
        rect
    }

    /// The op in the inspector, as in `aten.div.Tensor, step 3`.
    #[track_caller]
    pub fn selected(&self) -> String {
        self.selections().pop().unwrap_or_else(|| panic!("nothing is selected: {:#?}", self.texts()))
    }

    pub fn selections(&self) -> Vec<String> {
        self.texts().iter().filter_map(|text| Some(text.split_once(", id ")?.0.to_owned())).collect()
    }

    #[track_caller]
    pub fn click_at(&mut self, at: Pos2) {
        self.0.hover_at(at);
        self.0.drag_at(at);
        self.0.drop_at(at);
        self.settle();
    }

    #[track_caller]
    pub fn click(&mut self, name: &str) {
        self.click_at(self.rect(name).center());
    }

    #[track_caller]
    pub fn drag(&mut self, from: Pos2, by: Vec2) {
        self.0.hover_at(from);
        self.0.drag_at(from);
        self.0.hover_at(from + by);
        self.0.drop_at(from + by);
        self.settle();
    }

    #[track_caller]
    pub fn press(&mut self, key: Key) {
        self.press_with(Modifiers::NONE, key);
    }

    #[track_caller]
    pub fn press_with(&mut self, modifiers: Modifiers, key: Key) {
        self.0.key_press_modifiers(modifiers, key);
        self.settle();
    }

    /// In place of what the field with the focus holds.
    #[track_caller]
    pub fn type_text(&mut self, text: &str) {
        self.0.key_press_modifiers(Modifiers::COMMAND, Key::A);
        self.0.event(egui::Event::Text(text.to_owned()));
        self.settle();
    }
}
