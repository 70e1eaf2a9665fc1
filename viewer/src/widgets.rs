//! The small parts that panes are made of.

use crate::theme::{mix, mono, palette, regular, strong};
use bytesize::ByteSize;
use egui::text::{LayoutJob, TextWrapping};
use egui::{
    Align, Align2, Button, Color32, CursorIcon, FontId, Frame, Layout, Painter, Pos2, Rect, Response, RichText, Role,
    Sense, Ui, WidgetInfo, pos2, vec2,
};
use gradtape_debugger::Place;
use gradtape_debugger::graph::short_name;
use gradtape_debugger::timeline::Scale;

pub const ROW_HEIGHT: f32 = 22.0;

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn op_name(place: &Place) -> &str {
    place.op.as_deref().map_or("no op", short_name)
}

/// The end of a dotted path, which says more than its start.
pub fn tail(path: &str, letters: usize) -> String {
    let mut parts = path.match_indices('.').map(|(at, _)| &path[at + 1..]);
    match parts.find(|rest| rest.len() < letters) {
        Some(rest) if path.len() > letters => format!("…{rest}"),
        _ => path.to_owned(),
    }
}

/// A place's module, or failing that its line.
pub fn whereabouts(place: &Place, letters: usize) -> String {
    place.module.as_deref().filter(|path| !path.is_empty()).map_or_else(|| place.short_line(), |it| tail(it, letters))
}

/// One line of painted text.
pub struct Ink(pub FontId, pub Color32);

impl Ink {
    /// It is cut short with an ellipsis where it would be wider than `room`.
    pub fn fit(&self, painter: &Painter, at: Pos2, anchor: Align2, text: &str, room: f32) -> Rect {
        if room < self.0.size * 1.5 {
            return Rect::from_pos(at);
        }
        let mut job = LayoutJob::simple_singleline(text.to_owned(), self.0.clone(), self.1);
        job.wrap = TextWrapping::truncate_at_width(room.round());
        let galley = painter.layout_job(job);
        let rect = anchor.anchor_size(at, galley.size());
        painter.galley(rect.min, galley, self.1);
        rect
    }

    /// Takes what it needs from the left of a line.
    pub fn left(&self, painter: &Painter, line: &mut Rect, text: &str) {
        line.min.x = self.fit(painter, line.left_center(), Align2::LEFT_CENTER, text, line.width()).right() + 7.0;
    }

    pub fn right(&self, painter: &Painter, line: &mut Rect, text: &str) {
        line.max.x = self.fit(painter, line.right_center(), Align2::RIGHT_CENTER, text, line.width()).left() - 7.0;
    }

    /// On a rounded patch of its own.
    pub fn patch(&self, painter: &Painter, at: Pos2, anchor: Align2, text: &str, fill: Color32) -> Rect {
        let galley = painter.layout_no_wrap(text.to_owned(), self.0.clone(), self.1);
        let rect = anchor.anchor_size(at, galley.size() + vec2(0.9, 0.2) * self.0.size);
        painter.rect_filled(rect, self.0.size * 0.4, fill);
        painter.galley(rect.center() - galley.size() / 2.0, galley, self.1);
        rect
    }
}

/// Takes a coloured word from the right of a line.
pub fn badge(painter: &Painter, line: &mut Rect, text: &str, colour: Color32, font_size: f32) {
    let (at, fill) = (line.right_center(), colour.gamma_multiply(0.18));
    line.max.x = Ink(strong(font_size), colour).patch(painter, at, Align2::RIGHT_CENTER, text, fill).left() - 6.0;
}

pub fn pill(ui: &mut Ui, text: &str, colour: Color32) -> Response {
    let galley = ui.painter().layout_no_wrap(text.to_owned(), strong(11.5), colour);
    let (rect, response) = ui.allocate_exact_size(galley.size() + vec2(14.0, 6.0), Sense::hover());
    ui.painter().rect_filled(rect, 5.0, colour.gamma_multiply(0.18));
    ui.painter().galley(rect.center() - galley.size() / 2.0, galley, colour);
    response.widget_info(|| WidgetInfo::labeled(Role::Label, true, text));
    response
}

/// Gives something painted a name, for assistive technology and for tests.
pub fn named(response: Response, name: impl Fn() -> String) -> Response {
    response.widget_info(|| WidgetInfo::labeled(Role::Button, true, name()));
    response
}

/// A line that can be clicked, and the room inside it.
pub fn row(ui: &mut Ui, height: f32, is_selected: bool, name: impl Fn() -> String) -> (Rect, Response) {
    let (rect, response) = ui.allocate_exact_size(vec2(ui.available_width(), height), Sense::click());
    let colours = palette(ui);
    if is_selected || response.hovered() {
        ui.painter().rect_filled(rect, 5.0, colours.accent.gamma_multiply(if is_selected { 0.22 } else { 0.1 }));
    }
    (rect.shrink2(vec2(6.0, 0.0)), named(response, name).on_hover_cursor(CursorIcon::PointingHand))
}

/// A line that leads to an op. `role` says what that op is to this one.
pub fn op_link(ui: &mut Ui, role: &str, place: &Place, note: &str) -> Response {
    let name = || format!("{role} {} at {}", op_name(place), whereabouts(place, usize::MAX));
    let ((mut line, response), colours) = (row(ui, ROW_HEIGHT - 2.0, false, name), palette(ui));
    // Flush with the text around it.
    line = line.expand2(vec2(6.0, 0.0));
    let painter = ui.painter();
    if !note.is_empty() {
        Ink(regular(11.5), colours.dim).right(painter, &mut line, note);
    }
    Ink(regular(12.0), colours.dim).left(painter, &mut line, role);
    Ink(strong(12.0), colours.accent).left(painter, &mut line, op_name(place));
    let (place_text, line_is_short) = (whereabouts(place, (line.width() / 6.4) as usize), line.width() < 56.0);
    Ink(regular(11.5), colours.dim).left(painter, &mut line, if line_is_short { "" } else { &place_text });
    response
}

/// A heading, with controls at its right.
pub fn section_with(ui: &mut Ui, title: &str, controls: impl FnOnce(&mut Ui)) {
    ui.add_space(7.0);
    ui.horizontal(|ui| {
        let text = RichText::new(title.to_uppercase()).font(strong(10.5)).extra_letter_spacing(0.6);
        ui.label(text.color(palette(ui).dim));
        ui.with_layout(Layout::right_to_left(Align::Center), controls);
    });
}

pub fn section(ui: &mut Ui, title: &str) {
    section_with(ui, title, |_| {});
}

pub fn card<R>(ui: &mut Ui, tint: Option<Color32>, contents: impl FnOnce(&mut Ui) -> R) -> R {
    let colours = palette(ui);
    let fill = tint.map_or(colours.card, |tint| mix(colours.panel, tint, 0.1));
    let shown = Frame::new().fill(fill).corner_radius(7).inner_margin(vec2(10.0, 8.0)).show(ui, |ui| {
        ui.set_width(ui.available_width());
        contents(ui)
    });
    shown.inner
}

pub fn dim(ui: &mut Ui, text: impl Into<String>) -> Response {
    ui.label(RichText::new(text).size(12.0).color(palette(ui).dim))
}

/// One line in place of what cannot be shown. Hovering gives all of it.
pub fn remark(ui: &mut Ui, text: &str) {
    ui.add(egui::Label::new(RichText::new(text).size(12.0).color(palette(ui).dim)).truncate());
}

pub fn code(ui: &mut Ui, text: impl Into<String>) -> Response {
    ui.label(RichText::new(text).font(mono(11.5)))
}

pub fn link(ui: &mut Ui, text: &str) -> Response {
    ui.link(RichText::new(text).size(11.5))
}

/// A button with no frame until it is hovered or chosen.
pub fn tab(ui: &mut Ui, is_chosen: bool, text: &str) -> Response {
    let colour = if is_chosen { palette(ui).text } else { palette(ui).dim };
    ui.add(Button::selectable(is_chosen, RichText::new(text).color(colour)).stroke(egui::Stroke::NONE))
}

pub fn choice<T: PartialEq + Copy>(ui: &mut Ui, value: &mut T, options: &[(T, &str)]) {
    let spacing = std::mem::replace(&mut ui.spacing_mut().item_spacing.x, 2.0);
    for &(option, text) in options {
        if tab(ui, *value == option, text).clicked() {
            *value = option;
        }
    }
    ui.spacing_mut().item_spacing.x = spacing;
}

/// Names at the left, and their values wrapped beside them.
pub fn facts<'a>(ui: &mut Ui, name_width: f32, facts: impl IntoIterator<Item = (&'a str, &'a str)>) {
    for (name, value) in facts {
        ui.horizontal_top(|ui| {
            ui.allocate_ui_with_layout(vec2(name_width, 14.0), Layout::top_down(Align::Min), |ui| {
                ui.set_width(name_width);
                ui.add(egui::Label::new(RichText::new(name).size(12.0).color(palette(ui).dim)).truncate());
            });
            ui.vertical(|ui| code(ui, value));
        });
    }
}

/// In the middle of a pane that has nothing else to show.
pub fn notice(ui: &mut Ui, text: &str) {
    ui.vertical_centered(|ui| {
        ui.add_space((ui.available_height() * 0.4).min(300.0));
        ui.set_max_width(ui.available_width().min(520.0));
        ui.label(RichText::new(text).color(palette(ui).dim));
    });
}

/// Marks a non-finite value by shape.
pub fn cross(painter: &Painter, at: Pos2, reach: f32, colour: Color32) {
    for slope in [reach, -reach] {
        painter.line_segment([pos2(at.x - reach, at.y - slope), pos2(at.x + reach, at.y + slope)], (1.6, colour));
    }
}

pub fn height_of(value: f64, scale: &Scale, rect: Rect) -> f32 {
    rect.bottom() - rect.height() * scale.share(value)
}

/// Of a panel at the side of a window this wide.
pub fn side_width(window: f32) -> f32 {
    (window * 0.21).clamp(300.0, 400.0).min(window * 0.28)
}

pub fn file_name(path: &std::path::Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
