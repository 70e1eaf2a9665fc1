//! The window with no trace.

use crate::keys::Command;
use crate::request::Request;
use crate::theme::{mix, palette, regular, strong};
use crate::widgets::file_name;
use crate::widgets::{Ink, card, code, dim, row, section};
use egui::{Button, CentralPanel, Frame, Rect, RichText, Ui, UiBuilder, vec2};
use std::path::PathBuf;

pub fn show(ui: &mut Ui, recent: &[PathBuf], has_demo: bool, requests: &mut Vec<Request>) {
    let colours = palette(ui);
    CentralPanel::default().frame(Frame::new().fill(colours.canvas)).show(ui, |ui| {
        let column = Rect::from_center_size(ui.max_rect().center(), vec2(480.0, 280.0 + 30.0 * recent.len() as f32));
        ui.scope_builder(UiBuilder::new().max_rect(column), |ui| {
            ui.horizontal(|ui| {
                crate::toolbar::logo(ui, 42.0);
                ui.label(RichText::new("gradtape").font(strong(30.0)));
            });
            ui.label(RichText::new("Open a recorded run, and see the op where it went wrong.").size(15.0));
            ui.add_space(14.0);
            ui.horizontal(|ui| {
                let button = |text| Button::new(RichText::new(text).font(strong(13.5))).min_size(vec2(150.0, 34.0));
                if has_demo && ui.add(button("Try the demo").fill(mix(colours.panel, colours.accent, 0.4))).clicked() {
                    requests.push(Request::Demo);
                }
                requests.extend(ui.add(button("Open a trace…")).clicked().then_some(Request::Command(Command::Open)));
            });
            dim(ui, "Or drop a trace on this window.");
            ui.add_space(8.0);
            section(ui, "Record your own");
            card(ui, None, |ui| code(ui, "gradtape record train.py\ngradtape view run.tape"));
            if !recent.is_empty() {
                section(ui, "Recent");
            }
            for path in recent {
                let (mut line, response) = row(ui, 24.0, false, || file_name(path));
                Ink(strong(12.5), colours.accent).left(ui.painter(), &mut line, &file_name(path));
                let folder = path.parent().unwrap_or(path).display().to_string();
                Ink(regular(12.0), colours.dim).left(ui.painter(), &mut line, &folder);
                requests.extend(response.clicked().then(|| Request::Open(path.clone(), None)));
            }
        });
    });
}
