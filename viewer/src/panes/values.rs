//! The elements of one of the selected op's tensors, computed by replay.

use super::heat_map::{HeatMap, colour, histogram};
use crate::Pane;
use crate::explorer::Explorer;
use crate::job::{Job, Pool};
use crate::keys::Command;
use crate::request::Request;
use crate::theme::{mix, mono, palette, regular, strong};
use crate::widgets::{Ink, dim, link, named, notice, pill, remark, section, tab};
use egui::{Align, Align2, Layout, Rect, RichText, Sense, StrokeKind, Ui, vec2};
use gradtape_debugger::inspect::{Replayer, Values, way_to};
use gradtape_debugger::replay::Operand;
use gradtape_debugger::words::{grouped, non_finite, number};
use gradtape_debugger::{Error, Node};
use gradtape_recorder::format::EventId;
use std::ffi::OsString;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// A larger replay may take minutes and much memory, so it waits for the pane to be opened.
const MOST_BYTES_UNASKED: u64 = 1 << 30;
const MOST_REMOTE_BYTES_UNASKED: u64 = 16 << 20;
const MOST_EVENTS_UNASKED: u64 = 500_000;
const CELL: egui::Vec2 = vec2(72.0, 22.0);
const NEARBY_ROWS: u64 = 5;

/// A rank, an op, and one of its tensors.
type Which = (u32, EventId, Operand);

pub struct ValuesPane {
    replayer: Arc<Mutex<Replayer>>,
    percent_replayed: Arc<AtomicU32>,
    chosen: Option<Which>,
    replays: Job<(Which, bool), Result<Arc<Values>, String>>,
    shown: Option<Arc<Values>>,
    /// The element in focus, and the plane through it.
    position: u64,
    axes: [Option<usize>; 2],
    maps: [HeatMap; 2],
    /// The element to focus on, once the values are there.
    sought: Option<Vec<u64>>,
}

fn sentence(error: &Error) -> String {
    format!("No values: {}.", error.to_string().trim_end_matches('.'))
}

/// An integer or a wide float in full, and a narrow float rounded.
fn digits(value: f64, is_float: bool, size_bytes: usize) -> String {
    if !value.is_finite() || is_float && size_bytes <= 4 {
        number(value)
    } else if value == 0.0 || (1e-6..1e20).contains(&value.abs()) {
        value.to_string()
    } else {
        format!("{value:e}")
    }
}

fn provenance(ui: &mut Ui, values: &Values) {
    let colours = palette(ui);
    match values.is_exact {
        _ if values.contradicts_recording() => {
            pill(ui, "Its NaNs and Infs differ from the recording's", colours.warning)
        }
        Some(true) => pill(ui, "The recorded bits", colours.good),
        Some(false) => pill(ui, &format!("Replayed on {}, with other bits", values.backend), colours.dim),
        None => pill(ui, &format!("Replayed on {}", values.backend), colours.dim),
    };
}

impl ValuesPane {
    pub fn new(python: Option<OsString>) -> ValuesPane {
        ValuesPane {
            replayer: Arc::new(Mutex::new(Replayer::new(python))),
            percent_replayed: Arc::default(),
            chosen: None,
            replays: Job::default(),
            shown: None,
            position: 0,
            axes: [None; 2],
            maps: Default::default(),
            sought: None,
        }
    }

    pub fn choose(&mut self, explorer: &Explorer, operand: Operand) {
        self.chosen = Some((explorer.rank, explorer.event, operand));
    }

    /// Of the selected op's main result.
    pub fn seek(&mut self, element: Vec<u64>) {
        (self.chosen, self.sought) = (None, Some(element));
    }

    pub fn step_to_bad(&mut self, forwards: bool) {
        let Some(Values { bad, .. }) = self.shown.as_deref() else { return };
        let next = match forwards {
            true => bad.iter().find(|&&at| at > self.position).or(bad.first()),
            false => bad.iter().rfind(|&&at| at < self.position).or(bad.last()),
        };
        self.position = next.copied().unwrap_or(self.position);
    }

    fn operand(&self, explorer: &Explorer) -> Option<Operand> {
        let chosen = self.chosen.filter(|&(rank, op, _)| (rank, op) == (explorer.rank, explorer.event));
        chosen.map(|(.., operand)| operand).or(explorer.own_detail()?.main_operand().map(|operand| operand.which))
    }

    /// The error is what to say in their place.
    fn values(&mut self, pool: &Pool, explorer: &Explorer, operand: Operand) -> Result<Arc<Values>, String> {
        let (source, op, replayer) = (explorer.source(), explorer.event, Arc::clone(&self.replayer));
        let percent = Arc::clone(&self.percent_replayed);
        // A keyframe may yet arrive, in a run that is followed.
        let key = ((explorer.rank, op, operand), way_to(explorer.rank(), op).is_some());
        let replayed = self.replays.want(pool, key, move |wanted| {
            let progress = |share: f32| {
                percent.store((share * 100.0) as u32, Ordering::Relaxed);
                wanted()
            };
            progress(0.0);
            let node = Node::get(source.rank(), op).ok_or("The trace does not have this op.")?;
            let values = replayer.lock().unwrap_or_else(PoisonError::into_inner).values(&node, operand, &progress);
            values.map(Arc::new).map_err(|error| sentence(&error))
        });
        let Some(replayed) = replayed else {
            pool.tick();
            return Err(format!("Replaying up to this op… {}%", self.percent_replayed.load(Ordering::Relaxed)));
        };
        let values = (*replayed).clone()?;
        if values.layout.numel() == 0 {
            return Err("This tensor has no elements.".to_owned());
        }
        if self.shown.replace(Arc::clone(&values)).is_none_or(|old| !Arc::ptr_eq(&old, &values)) {
            (self.position, self.axes) = (values.bad.first().copied().unwrap_or(0), values.natural_axes());
            self.maps = Default::default();
        }
        Ok(values)
    }

    /// In the inspector.
    pub fn preview(&mut self, ui: &mut Ui, pool: &Pool, explorer: &Explorer, requests: &mut Vec<Request>) {
        let output = explorer.own_detail().and_then(|detail| detail.main_operand()).map(|operand| operand.which);
        let Some(operand @ Operand::Output(_)) = output else { return };
        let Some(way) = way_to(explorer.rank(), explorer.event) else {
            return remark(
                ui,
                &format!(
                    "No values. To have them, record again with --keep {}.",
                    explorer.rank().steps.step_of(explorer.event)
                ),
            );
        };
        let events = way.end.0.saturating_sub(way.start.0);
        let most_bytes = if explorer.run.trace.is_remote() { MOST_REMOTE_BYTES_UNASKED } else { MOST_BYTES_UNASKED };
        if explorer.run.trace.bytes > most_bytes || events > MOST_EVENTS_UNASKED {
            let offer =
                format!("Replay from step {} for its values", grouped(explorer.rank().steps.step_of(way.start)));
            return requests
                .extend(link(ui, &offer).clicked().then_some(Request::Command(Command::Show(Pane::Values))));
        }
        let values = match self.values(pool, explorer, operand) {
            Ok(values) if values.layout.numel() == 1 => return,
            Ok(values) => values,
            Err(why) => return remark(ui, &why),
        };
        ui.add_space(2.0);
        ui.horizontal(|ui| {
            let width = ui.available_width() - ui.spacing().item_spacing.x - 2.0;
            ui.add_space(1.0);
            if let Some(position) =
                self.maps[0].show(ui, pool, vec2(width * 0.6, 64.0), &values, self.position, self.axes)
            {
                (self.position, self.chosen) = (position, None);
                requests.push(Request::Command(Command::Show(Pane::Values)));
            }
            histogram(ui, vec2(width * 0.4, 64.0), &values);
        });
        ui.add_space(2.0);
    }

    fn focus_bar(&mut self, ui: &mut Ui, values: &Values) {
        let (colours, value) = (palette(ui), values.get(self.position).unwrap_or(f64::NAN));
        let exact = digits(value, values.layout.dtype.is_float(), values.layout.dtype.size_bytes());
        let text = format!("{:?} = {exact}", values.layout.unravel(self.position).as_slice());
        ui.horizontal_wrapped(|ui| {
            let colour = if value.is_finite() { colours.text } else { colours.non_finite(value) };
            ui.label(RichText::new(text).font(strong(16.0)).color(colour));
            if values.bad.is_empty() {
                return remark(ui, "Every element is finite.");
            }
            ui.add_space(8.0);
            for (text, forwards) in [("← Previous bad", false), ("Next bad →", true)] {
                if ui.button(text).clicked() {
                    self.step_to_bad(forwards);
                }
            }
            let nth = values
                .bad
                .binary_search(&self.position)
                .map(|at| format!("{} of {}: ", grouped(at as u64 + 1), grouped(values.stats.non_finite())));
            dim(ui, format!("{}{}", nth.unwrap_or_default(), non_finite(&values.stats)));
        });
    }

    /// Each dimension has an index, and can be made the rows or the columns.
    fn slicing(&mut self, ui: &mut Ui, values: &Values) {
        let mut here = values.layout.unravel(self.position);
        ui.horizontal_wrapped(|ui| {
            ui.spacing_mut().item_spacing.x = 4.0;
            for (axis, &length) in values.layout.shape.iter().enumerate().filter(|(_, length)| **length > 1) {
                let label = dim(ui, format!("dim {axis}"));
                let index = egui::DragValue::new(&mut here[axis]).range(0..=length - 1).speed(0.1);
                ui.add(index.suffix(format!(" of {length}"))).labelled_by(label.id);
                for (side, name) in ["rows", "columns"].into_iter().enumerate() {
                    if tab(ui, self.axes[side] == Some(axis), name).clicked() {
                        self.axes[1 - side] =
                            self.axes[if self.axes[1 - side] == Some(axis) { side } else { 1 - side }];
                        self.axes[side] = Some(axis);
                    }
                }
                ui.add_space(14.0);
            }
        });
        self.position = values.layout.ravel(&here);
    }

    /// The numbers around the element in focus.
    fn nearby(&mut self, ui: &mut Ui, size: egui::Vec2, values: &Values) {
        let ((rect, _), colours) = (ui.allocate_exact_size(size, Sense::hover()), palette(ui));
        let here = values.layout.unravel(self.position);
        let span = |side: usize, most: u64| {
            let (at, length) = self.axes[side].map_or((0, 1), |axis| (here[axis], values.layout.shape[axis]));
            let first = at.saturating_sub(most / 2).min(length.saturating_sub(most));
            first..length.min(first + most)
        };
        let (rows, columns) = (span(0, NEARBY_ROWS), span(1, ((size.x - 44.0) / CELL.x) as u64));
        let (origin, ink) = (rect.min + vec2(44.0, CELL.y), Ink(regular(10.5), colours.dim));
        for (row, column) in rows.clone().flat_map(|row| columns.clone().map(move |column| (row, column))) {
            let offset = vec2((column - columns.start) as f32, (row - rows.start) as f32) * CELL;
            let (cell, mut index) = (Rect::from_min_size(origin + offset, CELL).shrink(1.0), here.clone());
            for (axis, at) in self.axes.into_iter().zip([row, column]) {
                axis.into_iter().for_each(|axis| index[axis] = at);
            }
            let (position, painter) = (values.layout.ravel(&index), ui.painter());
            let value = values.get(position).unwrap_or(f64::NAN);
            painter.rect_filled(cell, 3.0, mix(colours.card, colour(colours, values, value), 0.3));
            let text = Ink(mono(11.0), if value.is_finite() { colours.text } else { colours.non_finite(value) });
            text.fit(painter, cell.right_center() - vec2(5.0, 0.0), Align2::RIGHT_CENTER, &number(value), CELL.x);
            if position == self.position {
                painter.rect_stroke(cell, 3.0, (1.5, colours.text), StrokeKind::Inside);
            }
            if row == rows.start {
                ink.fit(painter, cell.right_top() - vec2(5.0, 4.0), Align2::RIGHT_BOTTOM, &column.to_string(), CELL.x);
            }
            if column == columns.start && self.axes[0].is_some() {
                ink.fit(painter, cell.left_center() - vec2(6.0, 0.0), Align2::RIGHT_CENTER, &row.to_string(), 44.0);
            }
            let response = ui.interact(cell, ui.scope_id().with(position), Sense::click());
            if named(response, || format!("Element {:?}", index.as_slice())).clicked() {
                self.position = position;
            }
        }
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &Explorer, requests: &mut Vec<Request>) {
        let Some(detail) = explorer.own_detail() else {
            return notice(ui, if explorer.selection.is_some() { "Reading the op…" } else { "No op is selected." });
        };
        let Some(operand) = self.operand(explorer) else { return notice(ui, "This op has no tensor.") };
        let values = self.values(pool, explorer, operand);
        ui.horizontal(|ui| {
            ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
                if let Ok(values) = &values {
                    requests.extend(tab(ui, false, "Save…").clicked().then(|| Request::SaveTensor(Arc::clone(values))));
                    provenance(ui, values);
                }
                ui.with_layout(Layout::left_to_right(Align::Center), |ui| {
                    egui::ScrollArea::horizontal().show(ui, |ui| {
                        ui.spacing_mut().item_spacing.x = 2.0;
                        for each in detail.outputs.iter().chain(&detail.inputs) {
                            if tab(ui, each.which == operand, &format!("{} {:?}", each.name(), each.facts.shape))
                                .clicked()
                            {
                                self.choose(explorer, each.which);
                            }
                        }
                    });
                });
            });
        });
        let values = match values {
            Ok(values) => values,
            Err(why) => return notice(ui, &why),
        };
        ui.add_space(6.0);
        if let Some(element) = self.sought.take_if(|_| !explorer.is_loading()) {
            let shape = &values.layout.shape;
            let is_inside = element.len() == shape.len() && element.iter().zip(shape).all(|(at, length)| at < length);
            self.position = if is_inside { values.layout.ravel(&element) } else { self.position };
        }
        // As high as a button, so that words and buttons share a line.
        let usual = std::mem::replace(&mut ui.spacing_mut().interact_size.y, 24.0);
        self.focus_bar(ui, &values);
        self.slicing(ui, &values);
        ui.spacing_mut().interact_size.y = usual;
        ui.add_space(6.0);
        let (width, below) = (ui.available_width(), CELL.y * (NEARBY_ROWS + 1) as f32);
        let rows = self.axes[0].map_or(1, |axis| values.layout.shape[axis]);
        let height = (ui.available_height() - below - 44.0).min(rows as f32 * 60.0).max(40.0);
        let clicked = self.maps[1].show(ui, pool, vec2(width, height), &values, self.position, self.axes);
        self.position = clicked.unwrap_or(self.position);
        ui.horizontal_top(|ui| {
            ui.vertical(|ui| {
                ui.set_width(width * 0.62);
                section(ui, "Around this element");
                self.nearby(ui, vec2(width * 0.62, below), &values);
            });
            ui.vertical(|ui| {
                section(ui, "Finite values, log counts");
                histogram(ui, vec2(ui.available_width(), below), &values);
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::digits;

    #[test]
    fn an_index_is_not_rounded_and_an_extreme_double_has_an_exponent() {
        assert_eq!([true, false].map(|is_float| digits(1234567.0, is_float, 4)), ["1.23e6", "1234567"]);
        assert_eq!([1.5e300, -1e-300, 0.125].map(|value| digits(value, true, 8)), ["1.5e300", "-1e-300", "0.125"]);
    }
}
