//! All about the selected op.

use super::source::SourceView;
use super::values::ValuesPane;
use crate::Pane;
use crate::clipboard::one_line;
use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use crate::request::Request;
use crate::theme::{palette, phase_mark, regular, strong};
use crate::widgets::{self, Ink, card, code, cross, dim, height_of, link, named, op_link, pill, section, section_with};
use egui::{Align2, RichText, ScrollArea, Sense, Ui, pos2, vec2};
use gradtape_debugger::describe::StatsFacts;
use gradtape_debugger::graph::short_name;
use gradtape_debugger::inspect::{Detail, Operand, Sample, history};
use gradtape_debugger::timeline::Scale;
use gradtape_debugger::words::{grouped, non_finite, number};
use gradtape_debugger::{Node, Place, Run, replay};
use gradtape_recorder::format::EventId;

#[derive(Default)]
pub struct Inspector {
    source: SourceView,
    histories: Job<(Same<Run>, u32, EventId), Vec<Sample>>,
}

/// The values pane, and whether to show a preview of it. `None` where there is no such pane.
type Values<'a> = Option<(&'a mut ValuesPane, bool)>;

fn step_note(place: &Place, own: &Place) -> String {
    if place.step == own.step { String::new() } else { format!("step {}", place.step) }
}

/// As many of them as fit side by side.
fn statistics(ui: &mut Ui, stats: &StatsFacts) {
    let (rect, response) = ui.allocate_exact_size(vec2(ui.available_width(), 28.0), Sense::hover());
    let (painter, colours) = (ui.painter(), palette(ui));
    let measures = [("min", stats.min), ("max", stats.max), ("rms", stats.rms), ("mean", stats.mean)];
    let mut cells = measures.map(|(name, value)| (name, number(value))).to_vec();
    cells.push(("zeros", grouped(stats.zeros)));
    let (mut left, usual) = (rect.left(), (rect.width() / 5.0).max(62.0));
    for (name, text) in &cells {
        let figure = painter.layout_no_wrap(text.clone(), regular(12.0), colours.text);
        let width = figure.size().x.max(28.0);
        if left + width > rect.right() {
            break;
        }
        Ink(regular(10.0), colours.dim).fit(painter, pos2(left, rect.top()), Align2::LEFT_TOP, name, usual);
        painter.galley(pos2(left, rect.top() + 13.0), figure, colours.text);
        left += usual.max(width + 10.0);
    }
    let lines = cells.iter().map(|(name, text)| format!("\n{name} {text}"));
    let digest = stats.digest.iter().map(|digest| format!("\ndigest {digest}"));
    let whole = format!("Of the finite elements:{}", String::from_iter(lines.chain(digest)));
    named(response, || whole.clone()).on_hover_text(&whole);
}

fn tensor(ui: &mut Ui, detail: &Detail, operand: &Operand, explorer: &mut Explorer, has_values: bool) -> bool {
    let (colours, facts, mut is_chosen) = (palette(ui), &operand.facts, false);
    card(ui, None, |ui| {
        ui.spacing_mut().item_spacing.y = 3.0;
        let stats = facts.stats.as_ref().map(StatsFacts::to_stats);
        ui.horizontal_wrapped(|ui| {
            let name = RichText::new(operand.name()).font(strong(12.0));
            match has_values {
                true => is_chosen = ui.link(name).on_hover_text("Show its values").clicked(),
                false => _ = ui.label(name),
            }
            code(ui, format!("{}{:?}", facts.dtype, facts.shape));
            if let Some(stats) = stats.filter(|stats| !stats.is_finite()) {
                let colour = if stats.nan > 0 { colours.bad } else { colours.warning };
                ui.label(RichText::new(non_finite(&stats).replace(' ', "\u{a0}")).font(strong(11.5)).color(colour));
            }
        });
        if let Some(label) = &facts.label {
            ui.label(RichText::new(label).size(11.5).color(colours.dim));
        }
        let elements = facts.shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
        if let Some(stats) = facts.stats.as_ref().filter(|_| stats.is_some_and(|it| it.non_finite() < elements)) {
            statistics(ui, stats);
        }
        if let Some(writer) = &operand.writer
            && op_link(ui, "From", writer, &step_note(writer, &detail.place)).clicked()
        {
            explorer.go(writer.event);
        }
        if operand.writer_is_lost {
            dim(ui, "From before the ops that the trace has kept");
        }
    });
    is_chosen
}

fn header(ui: &mut Ui, detail: &Detail, explorer: &Explorer) {
    let (colours, place) = (palette(ui), &detail.place);
    ui.add_space(4.0);
    ui.horizontal_wrapped(|ui| {
        ui.label(RichText::new(short_name(&detail.name)).font(strong(18.0))).on_hover_text(&detail.name);
        if let Some(selection) = &explorer.selection {
            let phase = selection.sheet.site(selection.row).phase;
            pill(ui, &format!("{} {}", phase_mark(phase), phase.name()), colours.phase(phase));
        }
        if explorer.cause() == Some(place.event) {
            pill(ui, explorer.flag, colours.bad);
        }
    });
    dim(ui, format!("{}, step {}, id {}", detail.name, place.step, place.event.0));
    if let Some(path) = place.module.as_ref().filter(|path| !path.is_empty()) {
        dim(ui, format!("{path} ({})", place.module_class.as_deref().unwrap_or("a module")));
    }
    if let Some(error) = &detail.error {
        card(ui, Some(colours.bad), |ui| code(ui, error.trim()));
    }
}

fn neighbours(ui: &mut Ui, detail: &Detail, explorer: &mut Explorer) {
    let mut links: Vec<_> = detail.forward.iter().map(|place| ("Forward".to_owned(), detail.rank, place)).collect();
    links.extend(detail.backward.iter().map(|place| ("Backward".to_owned(), detail.rank, place)));
    links.extend(detail.readers.iter().map(|place| ("Read by".to_owned(), detail.rank, place)));
    links.extend(detail.other_ranks.iter().map(|(rank, place)| (format!("On rank {rank}"), *rank, place)));
    if !links.is_empty() {
        section(ui, "Leads to");
    }
    ui.scope(|ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        for (role, rank, place) in links {
            if op_link(ui, &role, place, &step_note(place, &detail.place)).clicked() {
                explorer.go_on(rank, place.event);
            }
        }
    });
}

/// Samples stand evenly apart, so that the steps near this one, which are all there, get most of the room.
fn trend(ui: &mut Ui, samples: &[Sample], explorer: &mut Explorer) {
    let ((rect, response), colours) =
        (ui.allocate_exact_size(vec2(ui.available_width(), 78.0), Sense::click()), palette(ui));
    let (painter, plot) =
        (ui.painter(), egui::Rect::from_min_max(rect.min + vec2(58.0, 12.0), rect.max - vec2(12.0, 22.0)));
    painter.rect_filled(rect, 7.0, colours.card);
    let peak = |sample: &Sample| Some(sample.stats.peak()).filter(|&peak| peak > 0.0 || sample.stats.is_finite());
    let scale = Scale::over(samples.iter().filter_map(peak)).unwrap_or(Scale { ends: [0.0; 2], is_log: false });
    let x = |index: usize| plot.left() + plot.width() * index as f32 / (samples.len() - 1) as f32;
    let points =
        samples.iter().enumerate().filter_map(|(at, it)| Some(pos2(x(at), height_of(peak(it)?, &scale, plot))));
    painter.line(points.collect(), (1.5, colours.accent));
    let ink = Ink(regular(10.0), colours.dim);
    for value in scale.ends {
        ink.fit(
            painter,
            pos2(plot.left() - 8.0, height_of(value, &scale, plot)),
            Align2::RIGHT_CENTER,
            &number(value),
            50.0,
        );
    }
    for (index, anchor) in [(0, Align2::LEFT_TOP), (samples.len() - 1, Align2::RIGHT_TOP)] {
        ink.fit(painter, pos2(x(index), plot.bottom() + 6.0), anchor, &format!("step {}", samples[index].step), 90.0);
    }
    for (index, sample) in samples.iter().enumerate() {
        if !sample.stats.is_finite() {
            cross(painter, pos2(x(index), plot.top()), 3.0, colours.bad);
        } else if sample.op == explorer.event {
            painter.circle_filled(pos2(x(index), height_of(sample.stats.peak(), &scale, plot)), 3.5, colours.text);
        }
    }
    let response = named(response, || format!("History over {} steps", samples.len()));
    let Some(pointer) = response.hover_pos() else { return };
    let nearest = ((pointer.x - plot.left()) / plot.width() * (samples.len() - 1) as f32).round() as usize;
    let Sample { step, op, stats } = samples[nearest.min(samples.len() - 1)];
    let text = format!("Step {step}: up to {}, rms {} {}", number(stats.peak()), number(stats.rms), non_finite(&stats));
    if response.on_hover_text_at_pointer(text).clicked() {
        explorer.go(op);
    }
}

impl Inspector {
    fn history(&mut self, ui: &mut Ui, pool: &Pool, detail: &Detail, explorer: &mut Explorer) {
        let Some(replay::Operand::Output(output)) = detail.main_operand().map(|operand| operand.which) else { return };
        let (source, op) = (explorer.source(), detail.place.event);
        let samples = self.histories.want(pool, (Same::as_(&source.run), detail.rank, op), move |wanted| {
            Node::get(source.rank(), op).map(|node| history(&node, output, wanted)).unwrap_or_default()
        });
        if let Some(samples) = samples.filter(|samples| samples.len() > 1) {
            section(ui, "Its largest magnitude, step by step");
            trend(ui, &samples, explorer);
        }
    }

    pub fn show(
        &mut self,
        ui: &mut Ui,
        pool: &Pool,
        explorer: &mut Explorer,
        mut values: Values,
        requests: &mut Vec<Request>,
    ) {
        let detail = explorer.detail.clone();
        ScrollArea::vertical().id_salt("inspector").auto_shrink(false).show(ui, |ui| {
            let Some(Some(detail)) = detail.as_deref() else { return };
            header(ui, detail, explorer);
            if values.is_some() {
                self.source.show(ui, detail);
            }
            let mut chosen = None;
            let has_values = values.is_some();
            let mut tensors = |ui: &mut Ui, title: &str, operands: &[Operand], explorer: &mut Explorer| {
                if !operands.is_empty() {
                    section(ui, title);
                }
                for operand in operands {
                    chosen =
                        if tensor(ui, detail, operand, explorer, has_values) { Some(operand.which) } else { chosen };
                }
            };
            tensors(ui, "Result", &detail.outputs, explorer);
            if let Some((pane, true)) = &mut values {
                pane.preview(ui, pool, explorer, requests);
            }
            tensors(ui, "Inputs", &detail.inputs, explorer);
            if let Some(((pane, _), which)) = values.as_mut().zip(chosen) {
                pane.choose(explorer, which);
                requests.push(Request::Command(Command::Show(Pane::Values)));
            }
            if detail.unlisted > 0 {
                dim(ui, format!("and {} more tensors", grouped(detail.unlisted as u64)));
            }
            if !detail.arguments.is_empty() {
                section_with(ui, "Arguments", |ui| {
                    if link(ui, "Copy").clicked() {
                        let pairs = detail.arguments.iter().map(|(name, value)| format!("{name}={value}"));
                        ui.ctx().copy_text(one_line(&Vec::from_iter(pairs).join(", ")));
                    }
                });
                widgets::facts(ui, 100.0, detail.arguments.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            }
            self.history(ui, pool, detail, explorer);
            neighbours(ui, detail, explorer);
            if values.is_none() {
                self.source.show(ui, detail);
            }
        });
    }
}
