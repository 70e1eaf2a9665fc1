//! The keyboard: one table gives both what the keys do and the help that lists them.

use crate::Pane;
use crate::theme::{mono, palette};
use crate::widgets::section;
use egui::{Key, KeyboardShortcut, Modifiers, RichText, Ui};

/// A `bool` is the direction: forwards, or in.
#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Op(bool),
    NonFinite(bool),
    Step(bool),
    Element(bool),
    Derivative,
    Producer,
    Consumer,
    Cause,
    Harm,
    Back,
    Search,
    Fit,
    Zoom(bool),
    Collapse,
    Show(Pane),
    Open,
    Compare,
    SaveReport,
    Theme,
    Help,
    Quit,
}

type Binding = (KeyboardShortcut, Command);

const fn plain(key: Key, command: Command) -> Binding {
    (KeyboardShortcut::new(Modifiers::NONE, key), command)
}

const fn with(modifiers: Modifiers, key: Key, command: Command) -> Binding {
    (KeyboardShortcut::new(modifiers, key), command)
}

type Topic = (&'static str, &'static [(&'static str, &'static [Binding])]);

const TOPICS: [Topic; 3] = {
    use Command::*;
    [
        (
            "Go to",
            &[
                ("The next or previous op", &[plain(Key::ArrowDown, Op(true)), plain(Key::ArrowUp, Op(false))]),
                (
                    "The next or previous non-finite op",
                    &[plain(Key::N, NonFinite(true)), with(Modifiers::SHIFT, Key::N, NonFinite(false))],
                ),
                (
                    "The next or previous bad element",
                    &[plain(Key::E, Element(true)), with(Modifiers::SHIFT, Key::E, Element(false))],
                ),
                (
                    "This op in the next or previous step",
                    &[plain(Key::ArrowRight, Step(true)), plain(Key::ArrowLeft, Step(false))],
                ),
                ("Its backward op, or its forward op", &[plain(Key::B, Derivative)]),
                ("Its producer or its consumer", &[plain(Key::P, Producer), plain(Key::C, Consumer)]),
                ("The cause or the harm", &[plain(Key::Home, Cause), plain(Key::End, Harm)]),
                ("Where you were before", &[plain(Key::Backspace, Back)]),
                ("The search box", &[plain(Key::Slash, Search), with(Modifiers::COMMAND, Key::F, Search)]),
            ],
        ),
        (
            "View",
            &[
                (
                    "Graph, values, memory, run, diff or layers",
                    &[
                        plain(Key::Num1, Show(Pane::Graph)),
                        plain(Key::Num2, Show(Pane::Values)),
                        plain(Key::Num3, Show(Pane::Memory)),
                        plain(Key::Num4, Show(Pane::Run)),
                        plain(Key::Num5, Show(Pane::Diff)),
                        plain(Key::Num6, Show(Pane::Layers)),
                    ],
                ),
                ("Fit the graph", &[plain(Key::F, Fit)]),
                (
                    "Zoom in or out",
                    &[plain(Key::Plus, Zoom(true)), plain(Key::Equals, Zoom(true)), plain(Key::Minus, Zoom(false))],
                ),
                ("Close all other modules", &[plain(Key::X, Collapse)]),
                ("Light or dark", &[plain(Key::T, Theme)]),
                ("This help", &[plain(Key::Questionmark, Help), plain(Key::F1, Help)]),
            ],
        ),
        (
            "Files",
            &[
                ("Open a trace", &[with(Modifiers::COMMAND, Key::O, Open)]),
                ("Compare with another", &[with(Modifiers::COMMAND, Key::D, Compare)]),
                ("Save a report", &[with(Modifiers::COMMAND, Key::S, SaveReport)]),
                ("Quit", &[with(Modifiers::COMMAND, Key::Q, Quit)]),
            ],
        ),
    ]
};

/// Takes this frame's keys. While text is being typed, only those with Ctrl count.
pub fn pressed(ui: &Ui) -> Vec<Command> {
    let is_typing = ui.ctx().text_edit_focused();
    let all = TOPICS.iter().flat_map(|(_, lines)| *lines).flat_map(|(_, bindings)| *bindings);
    let mut bindings: Vec<_> = all.filter(|(keys, _)| keys.modifiers.command || !is_typing).collect();
    // A key without Shift also matches one with it.
    bindings.sort_by_key(|(keys, _)| !keys.modifiers.shift);
    let pressed = bindings.into_iter().filter(|(keys, _)| ui.input_mut(|input| input.consume_shortcut(keys)));
    pressed.map(|(_, command)| *command).collect()
}

fn key_text(keys: &KeyboardShortcut) -> String {
    let key = match keys.logical_key {
        Key::ArrowDown => "↓",
        Key::ArrowUp => "↑",
        Key::ArrowLeft => "←",
        Key::ArrowRight => "→",
        other => other.symbol_or_name(),
    };
    let command = if cfg!(target_os = "macos") { "Cmd+" } else { "Ctrl+" };
    format!(
        "{}{key}",
        if keys.modifiers.command {
            command
        } else if keys.modifiers.shift {
            "Shift+"
        } else {
            ""
        }
    )
}

pub fn help(ui: &mut Ui) {
    ui.set_width(430.0);
    ui.heading("Keys");
    ui.spacing_mut().item_spacing = egui::vec2(4.0, 2.0);
    for (title, lines) in TOPICS {
        section(ui, title);
        for (what, bindings) in lines {
            ui.horizontal(|ui| {
                ui.label(*what);
                ui.with_layout(egui::Layout::right_to_left(egui::Align::Center), |ui| {
                    for (keys, _) in bindings.iter().rev() {
                        let cap = egui::Frame::new().fill(palette(ui).raised).corner_radius(4);
                        let text = RichText::new(key_text(keys)).font(mono(11.5));
                        cap.inner_margin(egui::vec2(6.0, 1.0)).show(ui, |ui| ui.label(text));
                    }
                });
            });
        }
    }
    ui.add_space(8.0);
    crate::widgets::dim(
        ui,
        "Drag or scroll to pan the graph, and scroll with Ctrl to zoom. Click a module to open it.",
    );
}
