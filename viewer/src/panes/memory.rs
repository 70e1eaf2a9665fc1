//! Memory over the run and over the step, and what is alive at the selected op.

use super::memory_chart::{Limits, Stacked};
use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::theme::{mono, palette, regular, strong};
use crate::widgets::{
    Ink, ROW_HEIGHT, choice, dim, named, notice, op_name, remark, row, section, section_with, size, tail,
};
use egui::{Align2, Rect, ScrollArea, Sense, Ui, vec2};
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_debugger::graph::Sheet;
use gradtape_debugger::memory::{Chart, Column, Device, Kind, Snapshot, StepMemory, Strip, Tally};
use gradtape_debugger::timeline::pass_count;
use gradtape_debugger::words::counted;
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

const STRIP_HEIGHT: f32 = 20.0;

type Step = (Arc<Sheet>, StepMemory);

#[derive(Default)]
pub struct MemoryPane {
    device: Option<Device>,
    percent_read: Arc<AtomicU32>,
    runs: Job<(Same<Run>, u32), Chart>,
    steps: Job<Same<Sheet>, Step>,
    snapshots: Job<(Same<Step>, EventId, Device), Snapshot>,
}

fn device_name(rank: &Rank, device: Device) -> &str {
    device.and_then(|device| rank.names.text(device)).unwrap_or("cpu")
}

fn legend(ui: &mut Ui, snapshot: &Snapshot) {
    ui.horizontal_wrapped(|ui| {
        ui.spacing_mut().item_spacing.x = 14.0;
        for (kind, bytes) in Kind::ALL.into_iter().zip(snapshot.levels) {
            let (colours, mut job) = (palette(ui), egui::text::LayoutJob::default());
            job.append("●", 0.0, egui::TextFormat::simple(regular(11.5), colours.kind(kind)));
            job.append(kind.name(), 4.0, egui::TextFormat::simple(regular(11.5), colours.dim));
            job.append(&size(bytes), 4.0, egui::TextFormat::simple(strong(11.5), colours.text));
            ui.add(egui::Label::new(job).extend());
        }
    });
}

/// Returns the op that made a block which was clicked.
fn strip(ui: &mut Ui, index: usize, strip: &Strip, has_allocator: bool, cursor: EventId) -> Option<EventId> {
    let ((rect, _), colours) =
        (ui.allocate_exact_size(vec2(ui.available_width(), STRIP_HEIGHT), Sense::hover()), palette(ui));
    let (painter, ink) = (ui.painter(), Ink(regular(10.5), colours.dim));
    let bar =
        Rect::from_min_max(rect.min + vec2(66.0, 0.0), rect.max - vec2(if has_allocator { 96.0 } else { 0.0 }, 0.0));
    ink.fit(painter, bar.left_center() - vec2(7.0, 0.0), Align2::RIGHT_CENTER, &size(strip.bytes), 62.0);
    painter.rect_filled(bar, 3.0, colours.raised.gamma_multiply(0.7));
    let response = named(ui.interact(bar, ui.scope_id().with(index), Sense::click()), || format!("Segment {index}"));
    if has_allocator {
        ink.fit(painter, rect.right_center(), Align2::RIGHT_CENTER, &format!("{} free", size(strip.free_bytes)), 92.0);
    }
    let x = |offset: u64| bar.left() + bar.width() * (offset as f64 / strip.bytes.max(1) as f64).min(1.0) as f32;
    let (mut blocks, mut hovered) = (egui::Mesh::default(), None);
    for piece in &strip.pieces {
        let block = bar.with_min_x(x(piece.offset)).with_max_x(x(piece.offset.saturating_add(piece.bytes)));
        let is_hovered = response.hover_pos().is_some_and(|at| block.expand2(vec2(0.5, 0.0)).contains(at));
        hovered = if is_hovered { Some(piece) } else { hovered };
        let colour = if is_hovered || piece.place.event == cursor { colours.text } else { colours.kind(piece.kind) };
        blocks.add_colored_rect(block.with_max_x(block.right() - if block.width() > 3.0 { 1.0 } else { 0.0 }), colour);
    }
    painter.add(blocks);
    let is_clicked = response.clicked();
    response.on_hover_text_at_pointer(match hovered {
        None => format!("A hole. The largest here is {}.", size(strip.largest_hole)),
        Some(piece) => {
            let (place, shape) = (&piece.place, piece.shape.as_deref().unwrap_or(""));
            let made = format!("{} at {}, step {}", op_name(place), place.short_line(), place.step);
            format!("{} {shape}, among the {}\n{made}", size(piece.bytes), piece.kind.name())
        }
    });
    hovered.filter(|_| is_clicked).map(|piece| piece.place.event)
}

/// Returns the op that made the largest tensor of a line which was clicked.
fn tallies(ui: &mut Ui, title: &str, tallies: &[Tally], with_source: bool) -> Option<EventId> {
    let (colours, most, mut clicked) = (palette(ui), tallies.first().map_or(1, |largest| largest.bytes.max(1)), None);
    section(ui, title);
    ui.spacing_mut().item_spacing.y = 0.0;
    ScrollArea::vertical().id_salt(title).auto_shrink(false).show_rows(ui, ROW_HEIGHT, tallies.len(), |ui, shown| {
        for tally in tallies.get(shown).unwrap_or_default() {
            let (mut line, response) =
                row(ui, ROW_HEIGHT, false, || format!("{} holds {}", tally.name, size(tally.bytes)));
            let (painter, mut at) = (ui.painter(), line.left_center() + vec2(0.0, -4.0));
            for (kind, bytes) in Kind::ALL.into_iter().zip(tally.levels) {
                let width = 56.0 * (bytes as f32 / most as f32);
                painter.rect_filled(Rect::from_min_size(at, vec2(width, 8.0)), 0.0, colours.kind(kind));
                at.x += width;
            }
            line.min.x += 126.0;
            let figure = Ink(mono(11.0), colours.text);
            figure.fit(painter, line.left_center(), Align2::RIGHT_CENTER, &size(tally.bytes), 70.0);
            line.min.x += 10.0;
            let name = if with_source { tally.name.clone() } else { tail(&tally.name, (line.width() / 6.6) as usize) };
            Ink(regular(12.0), colours.accent).left(painter, &mut line, &name);
            let source = tally.place.source.as_deref().filter(|_| with_source).unwrap_or("");
            Ink(mono(10.5), colours.dim).left(painter, &mut line, source.trim());
            let hint = format!("{}. Click for the op that made the largest.", counted(tally.tensors, "tensor"));
            clicked = if response.on_hover_text(hint).clicked() { Some(tally.place.event) } else { clicked };
        }
    });
    clicked
}

fn alive(ui: &mut Ui, snapshot: &Snapshot, cursor: EventId) -> Option<EventId> {
    let (strips, mut clicked) = (&snapshot.strips, None);
    match snapshot.has_allocator {
        true => section(ui, &format!("The allocator's {}", counted(strips.len() as u64, "segment"))),
        false => section(ui, "Live storages, largest first"),
    }
    let area = ScrollArea::vertical().id_salt("segments").max_height(ui.available_height() * 0.42);
    area.min_scrolled_height(STRIP_HEIGHT).show_rows(ui, STRIP_HEIGHT, strips.len(), |ui, shown| {
        for (index, each) in strips.iter().enumerate().take(shown.end).skip(shown.start) {
            clicked = strip(ui, index, each, snapshot.has_allocator, cursor).or(clicked);
        }
    });
    let (lines, modules) = ui.available_rect_before_wrap().split_left_right_at_fraction(0.58);
    for (rect, title, listed) in
        [(lines, "Alive, by line", &snapshot.lines), (modules, "Alive, by module", &snapshot.modules)]
    {
        let mut column = ui.new_child(egui::UiBuilder::new().id_salt(title).max_rect(rect));
        clicked = tallies(&mut column, title, listed, rect == lines).or(clicked);
    }
    clicked
}

fn limits(diagnosis: Option<&Diagnosis>, rank: &Rank, device: Device) -> Option<Limits> {
    let account = diagnosis?.memory.as_ref().map(|memory| &memory.account);
    let account = account.filter(|it| it.rank == rank.number && it.device == device_name(rank, device))?;
    let failure = diagnosis?.failure.as_ref().zip(account.requested_bytes);
    let refused = failure.map(|(it, request)| (it.place.event, account.peak_bytes.saturating_sub(request), request));
    Some(Limits { capacity_bytes: account.room_bytes(), refused })
}

impl MemoryPane {
    /// The step's does not wait for the run's.
    fn charts(&mut self, pool: &Pool, explorer: &Explorer) -> (Option<Arc<Chart>>, Option<Arc<Step>>) {
        let (source, percent) = (explorer.source(), Arc::clone(&self.percent_read));
        let run = self.runs.latest(pool, (Same::as_(&source.run), explorer.rank), move |wanted| {
            Chart::of_run(source.rank(), pass_count(source.rank()), |share| {
                percent.store((share * 100.0) as u32, Ordering::Relaxed);
                wanted()
            })
        });
        let step = explorer.selection.clone().filter(|it| it.sheet.rank == explorer.rank).and_then(|selection| {
            let (source, sheet) = (explorer.source(), selection.sheet);
            let run = run.clone().filter(|run| run.rank == sheet.rank);
            self.steps.latest(pool, Same::as_(&sheet), move |_| {
                let memory = StepMemory::of(source.rank(), sheet.events.clone(), run.as_deref());
                (sheet, memory)
            })
        });
        (run, step)
    }

    /// The user's choice, or else the device that ran out, or else the fullest.
    fn device(&self, chart: &Chart, rank: &Rank, diagnosis: Option<&Diagnosis>) -> Option<Device> {
        let blamed = diagnosis.and_then(|diagnosis| Some(&diagnosis.memory.as_ref()?.account));
        let named =
            chart.devices.keys().copied().find(|&it| blamed.is_some_and(|of| of.device == device_name(rank, it)));
        self.device.filter(|device| chart.devices.contains_key(device)).or(named).or(chart.fullest())
    }

    fn heading(&mut self, ui: &mut Ui, title: &str, chart: &Chart, rank: &Rank, device: Device) {
        ui.add_space(-10.0);
        section_with(ui, title, |ui| {
            let devices: Vec<_> = chart.devices.keys().rev().map(|&it| (it, device_name(rank, it))).collect();
            let mut chosen = device;
            choice(ui, &mut chosen, &devices);
            self.device = if chosen != device { Some(chosen) } else { self.device };
            if !chart.is_whole {
                dim(ui, "The trace lacks some events.");
            }
        });
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer, diagnosis: Option<&Diagnosis>) {
        let ((run, step), source, cursor) = (self.charts(pool, explorer), explorer.source(), explorer.event);
        let (rank, room) = (source.rank(), vec2(ui.available_width(), (ui.available_height() * 0.25).max(100.0)));
        let progress = format!("Following the allocations… {}%", self.percent_read.load(Ordering::Relaxed));
        if run.is_none() {
            pool.tick();
        }
        let Some(chart) = run.as_deref().or(step.as_deref().map(|(_, memory)| &memory.chart)) else {
            return notice(ui, &progress);
        };
        let Some(device) = self.device(chart, rank, diagnosis) else {
            return notice(ui, "The trace has no allocation.");
        };
        let (limits, mut clicked) = (limits(diagnosis, rank, device).unwrap_or_default(), None);
        // A run of one pass has nothing to show but that pass.
        let is_long = pass_count(rank) > 1;
        let title = if is_long { "Over the run, at each step's peak" } else { "Over the run's one step" };
        self.heading(ui, title, chart, rank, device);
        if let Some(columns) = run.as_ref().and_then(|run| run.devices.get(&device)).filter(|_| is_long) {
            let caption = |column: &Column| format!("step {}", rank.steps.step_of(column.events.start));
            clicked =
                Stacked { name: "Memory over the run", columns, limits, cursor, caption: &caption }.show(ui, room);
            if columns.iter().any(|column| column.unread != [0; 2]) {
                remark(
                    ui,
                    "Grey steps are not divided by kind. Their lower band outlasts the step. Click one for its kinds.",
                );
            }
        } else if is_long {
            ui.add_sized(room, egui::Label::new(progress));
        }
        if let Some(step) = step {
            let (sheet, memory) = &*step;
            if is_long {
                section(ui, &format!("Over step {}", sheet.step));
            }
            let phase = |column: &Column| sheet.row_near(column.at).map(|row| sheet.site(row).phase.name());
            let caption = |column: &Column| phase(column).unwrap_or_default().to_owned();
            let columns = memory.chart.devices.get(&device).map_or(&[][..], Vec::as_slice);
            let stacked = Stacked { name: "Memory over the step", columns, limits, cursor, caption: &caption };
            clicked = stacked.show(ui, room * vec2(1.0, if is_long { 0.8 } else { 1.4 })).or(clicked);
            // Until the cursor's own step is there, the one before stays as it ended.
            let (taken, at) = (source.clone(), cursor.min(sheet.events.end));
            let key = (Same::as_(&step), at, device);
            if let Some(snapshot) = self.snapshots.latest(pool, key, move |_| step.1.after(taken.rank(), at, device)) {
                legend(ui, &snapshot);
                clicked = alive(ui, &snapshot, cursor).or(clicked);
            }
        }
        clicked.into_iter().for_each(|event| explorer.go(event));
    }
}
