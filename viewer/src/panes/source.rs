//! An op's source line among its neighbours, and the stack above it.

use crate::clipboard::one_line;
use crate::theme::{mono, palette, regular};
use crate::widgets::{Ink, card, link, remark, row, section_with};
use egui::{Label, RichText, Shape, Ui};
use gradtape_debugger::inspect::{Detail, SourceLine};
use gradtape_recorder::format::{EventId, Frame};

#[derive(Default)]
pub struct SourceView {
    /// The frame that the user chose, and for which op of which rank.
    chosen: Option<((u32, EventId), usize)>,
    shows_libraries: bool,
}

fn short_place(frame: &Frame) -> String {
    format!("{}:{}", frame.file.rsplit(['/', '\\']).next().unwrap_or(&frame.file), frame.line)
}

fn listing(ui: &mut Ui, lines: &[SourceLine], marked: u32) {
    let colours = palette(ui);
    let indent_of = |line: &SourceLine| line.text.len() - line.text.trim_start_matches([' ', '\t']).len();
    let indent = lines.iter().map(indent_of).min().unwrap_or(0);
    ui.spacing_mut().item_spacing.y = 4.0;
    ui.spacing_mut().interact_size.y = 0.0;
    for line in lines {
        let (is_marked, behind) = (line.number == marked, ui.painter().add(Shape::Noop));
        let shown = ui.horizontal_top(|ui| {
            ui.set_width(ui.available_width());
            let number = RichText::new(format!("{}{:>4}", if is_marked { "›" } else { " " }, line.number));
            ui.add(Label::new(number.font(mono(11.0)).color(if is_marked { colours.accent } else { colours.wire })));
            let text = RichText::new(line.text[indent..].trim_end()).font(mono(11.0));
            let label = Label::new(text.color(if is_marked { colours.text } else { colours.dim }));
            ui.add(if is_marked { label.wrap() } else { label.truncate() });
        });
        if is_marked {
            let rect = shown.response.rect.expand2(egui::vec2(5.0, 2.5));
            ui.painter().set(behind, Shape::rect_filled(rect, 4.0, colours.accent.gamma_multiply(0.16)));
        }
    }
}

impl SourceView {
    pub fn show(&mut self, ui: &mut Ui, detail: &Detail) {
        let (colours, op) = (palette(ui), (detail.rank, detail.place.event));
        let chosen = self.chosen.filter(|(chosen, _)| *chosen == op).map_or(detail.innermost, |(_, frame)| frame);
        let is_listed = |index: usize| !detail.stack[index].library || index == detail.innermost || index == chosen;
        let hidden = (0..detail.stack.len()).filter(|&index| !is_listed(index)).count();
        section_with(ui, if detail.forward.is_some() { "Source of its forward op" } else { "Source" }, |ui| {
            if hidden > 0 {
                let text =
                    if self.shows_libraries { "Fewer frames".to_owned() } else { format!("{hidden} more frames") };
                self.shows_libraries ^= link(ui, &text).clicked();
            }
        });
        let Some((frame, lines)) = detail.stack.get(chosen).zip(detail.sources.get(chosen)) else {
            return remark(ui, "No line of the program ran this op.");
        };
        if lines.iter().any(|line| !line.text.is_empty()) {
            card(ui, None, |ui| listing(ui, lines, frame.line));
        }
        ui.scope(|ui| {
            ui.spacing_mut().item_spacing.y = 0.0;
            for (index, frame) in detail.stack.iter().enumerate() {
                if !self.shows_libraries && !is_listed(index) {
                    continue;
                }
                let (mut line, response) = row(ui, 20.0, false, || format!("Frame {}", short_place(frame)));
                let colour = if index == chosen { colours.text } else { colours.accent };
                Ink(regular(12.0), colour).left(ui.painter(), &mut line, &short_place(frame));
                let function = match frame.function.as_str() {
                    "" => frame.source.trim().to_owned(),
                    name => format!("in {name}"),
                };
                Ink(regular(11.5), colours.dim).left(ui.painter(), &mut line, &function);
                let whole = format!("{}:{}", frame.file, frame.line);
                response.context_menu(|ui| {
                    if ui.button("Copy the path and line").clicked() {
                        ui.ctx().copy_text(one_line(&whole));
                    }
                });
                self.chosen = if response.on_hover_text(whole).clicked() { Some((op, index)) } else { self.chosen };
            }
        });
    }
}
