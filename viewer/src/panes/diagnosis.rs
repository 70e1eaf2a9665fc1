//! The answer, in words. Every place that it names leads there.

use crate::explorer::Explorer;
use crate::request::Request;
use crate::theme::{mono, palette, regular, strong};
use crate::widgets::{
    self, Ink, ROW_HEIGHT, badge, card, dim, link, op_link, op_name, remark, row, section, section_with, size,
};
use egui::{Color32, RichText, Ui, pos2, vec2};
use gradtape_debugger::diagnose::{Diagnosis, Failure, Hop, Memory, Remark, Spike};
use gradtape_debugger::memory::Holder;

pub type Answer = Result<Diagnosis, gradtape_debugger::Error>;

/// A longer path shows this many hops at each end, until it is asked for whole.
const HOPS_AT_EACH_END: usize = 4;
const MOST_ROWS: usize = 5;
const MOST_FAILURES: usize = 50;

pub fn headline(ui: &mut Ui, text: &str, colour: Color32) {
    ui.label(RichText::new(text).font(strong(15.0)).color(colour));
}

fn advice(ui: &mut Ui, label: &str, text: &str, colour: Color32) {
    card(ui, Some(colour), |ui| {
        let mut job = egui::text::LayoutJob::default();
        job.append(label, 0.0, egui::TextFormat::simple(strong(12.5), colour));
        job.append(text, 6.0, egui::TextFormat::simple(regular(12.5), palette(ui).text));
        ui.label(job);
    });
}

fn hop(ui: &mut Ui, hop: &Hop, ends: [bool; 2], rank: u32, explorer: &mut Explorer) {
    let (place, colours) = (&hop.place, palette(ui));
    let name = || format!("Path: {} at {}, {}", op_name(place), widgets::whereabouts(place, usize::MAX), hop.holds);
    let (mut line, response) = row(ui, ROW_HEIGHT, (explorer.rank, explorer.event) == (rank, place.event), name);
    let (painter, dot) = (ui.painter(), line.left_center() + vec2(3.0, 0.0));
    let rail = [if ends[0] { dot.y } else { line.top() }, if ends[1] { dot.y } else { line.bottom() }];
    painter.line_segment(rail.map(|y| pos2(dot.x, y)), (1.5, colours.bad.gamma_multiply(0.5)));
    let (holds, tone) = hop.badge();
    let colour = colours.tone(tone);
    painter.circle_filled(dot, if ends.contains(&true) { 4.0 } else { 2.8 }, colour);
    line.min.x += 15.0;
    Ink(regular(11.0), colour).right(painter, &mut line, &holds);
    Ink(strong(12.0), colours.text).left(painter, &mut line, op_name(place));
    let place_text = widgets::whereabouts(place, (line.width() / 6.4) as usize);
    Ink(regular(11.5), colours.dim).left(painter, &mut line, &place_text);
    if response.clicked() {
        explorer.go_on(rank, place.event);
    }
}

fn path(ui: &mut Ui, failure: &Failure, explorer: &mut Explorer) {
    let (hops, id) = (&failure.path, ui.make_persistent_id("whole path"));
    let mut is_whole = ui.data(|data| data.get_temp(id)).unwrap_or(false);
    let hidden = HOPS_AT_EACH_END..hops.len().saturating_sub(HOPS_AT_EACH_END);
    section(ui, "Its path to the harm");
    ui.scope(|ui| {
        ui.spacing_mut().item_spacing.y = 0.0;
        for (index, each) in hops.iter().enumerate() {
            if is_whole || hidden.len() < 2 || !hidden.contains(&index) {
                hop(ui, each, [index == 0, index + 1 == hops.len()], failure.rank, explorer);
            } else if index == hidden.start {
                let text = format!("{} more", hidden.len());
                let ((mut line, response), colours) = (row(ui, ROW_HEIGHT, false, || text.clone()), palette(ui));
                for down in [-6.0, 0.0, 6.0] {
                    ui.painter().circle_filled(line.left_center() + vec2(3.0, down), 1.0, colours.bad);
                }
                line.min.x += 15.0;
                Ink(regular(11.5), colours.accent).left(ui.painter(), &mut line, &text);
                is_whole = response.clicked();
            }
        }
    });
    ui.data_mut(|data| data.insert_temp(id, is_whole));
}

fn holders(ui: &mut Ui, title: &str, holders: &[Holder], rank: u32, explorer: &mut Explorer) {
    if !holders.is_empty() {
        section(ui, title);
    }
    for Holder { place, bytes, .. } in holders.iter().take(MOST_ROWS) {
        let (colours, name) = (palette(ui), || format!("{title}: {}", place.short_line()));
        let (rect, response) = row(ui, 36.0, (explorer.rank, explorer.event) == (rank, place.event), name);
        let (mut first, mut second) = rect.shrink2(vec2(0.0, 2.0)).split_top_bottom_at_fraction(0.5);
        Ink(strong(12.0), colours.text).right(ui.painter(), &mut first, &size(*bytes));
        Ink(strong(12.0), colours.accent).left(ui.painter(), &mut first, &place.short_line());
        Ink(regular(11.5), colours.dim).left(ui.painter(), &mut first, op_name(place));
        Ink(mono(11.0), colours.dim).left(ui.painter(), &mut second, place.source.as_deref().unwrap_or("").trim());
        if response.clicked() {
            explorer.go_on(rank, place.event);
        }
    }
}

fn memory(
    ui: &mut Ui,
    Memory { account, remedies, warning }: &Memory,
    blamed: Option<&[Holder]>,
    explorer: &mut Explorer,
) {
    if let Some(warning) = warning {
        advice(ui, "Leak", warning, palette(ui).warning);
    }
    match &account.leak {
        Some(leak) => holders(ui, "The tensor that is kept", std::slice::from_ref(&leak.kept), account.rank, explorer),
        None => holders(ui, "Who holds the memory", blamed.unwrap_or_default(), account.rank, explorer),
    }
    if let Some(leak) = account.leak.as_ref().filter(|leak| leak.pins.len() > 1) {
        holders(ui, "What it keeps alive", &leak.pins, account.rank, explorer);
    }
    if !remedies.is_empty() {
        section(ui, "Estimated peak if you");
        for remedy in remedies {
            ui.horizontal_top(|ui| {
                let figure = ui.label(RichText::new(size(remedy.estimated_peak_bytes)).font(strong(12.0)));
                ui.add_space((60.0 - figure.rect.width()).max(0.0));
                ui.vertical(|ui| dim(ui, &remedy.change));
            });
        }
    }
}

/// The first bad element, and the data that it came from.
fn evidence(ui: &mut Ui, failure: &Failure, explorer: &mut Explorer, requests: &mut Vec<Request>) {
    let Some(element) = failure.elements.first().filter(|element| !element.is_empty()) else { return };
    ui.horizontal_wrapped(|ui| {
        ui.spacing_mut().item_spacing = vec2(4.0, 0.0);
        dim(ui, "Bad at");
        if ui.link(RichText::new(format!("element {element:?}")).size(12.0)).clicked() {
            explorer.go_on(failure.rank, failure.place.event);
            requests.push(Request::Element(element.clone()));
        }
        if let Some(rows) = &failure.rows {
            let sample = rows.batch_row.map(|row| format!("row {row} of the batch: ")).unwrap_or_default();
            let [index, tensor] = [&rows.index, &rows.tensor].map(|text| text.replace(' ', "\u{a0}"));
            let index =
                rows.sample.map_or(index, |sample| format!("sample {sample} of the data set, in {}", rows.index));
            dim(ui, format!("which comes from {sample}{index} of the {tensor} made at"));
            if ui.link(RichText::new(rows.place.short_line()).size(12.0)).clicked() {
                explorer.go_on(failure.rank, rows.place.event);
            }
        }
    });
}

fn failed(ui: &mut Ui, failure: &Failure, explorer: &mut Explorer, requests: &mut Vec<Request>) {
    let (colours, place) = (palette(ui), &failure.place);
    headline(ui, &failure.harm, colours.bad);
    if op_link(ui, failure.role(), place, &format!("step {}", place.step)).clicked() {
        explorer.go_on(failure.rank, place.event);
    }
    ui.label(RichText::new(&failure.explanation).size(12.5).line_height(Some(17.5)));
    evidence(ui, failure, explorer, requests);
    if let Some((waiting, &rank)) = failure.waiting.as_ref().and_then(|it| Some((it, it.ranks.first()?)))
        && op_link(ui, &format!("Rank {rank} waited in"), &waiting.place, "").clicked()
    {
        explorer.go_on(rank, waiting.place.event);
    }
    if let Some(text) = &failure.advice {
        ui.add_space(2.0);
        advice(ui, "Try", text, colours.good);
    }
    if failure.path.len() > 1 {
        path(ui, failure, explorer);
    }
}

fn remarks(ui: &mut Ui, title: &str, remarks: &[Remark], explorer: &mut Explorer) {
    if !remarks.is_empty() {
        section(ui, title);
    }
    for remark in remarks {
        if op_link(ui, &format!("Step {}", remark.place.step), &remark.place, "").clicked() {
            explorer.go_on(remark.rank, remark.place.event);
        }
        dim(ui, &remark.text);
    }
}

fn healthy(ui: &mut Ui, diagnosis: &Diagnosis, explorer: &mut Explorer) {
    let coverage = &diagnosis.coverage;
    coverage.unfinished.iter().for_each(|why| _ = ui.label(why));
    headline(ui, diagnosis.clean_bill(), palette(ui).good);
    ui.label(coverage.harmless_extent());
    coverage.losses().into_iter().for_each(|losses| _ = ui.label(losses));
    remarks(ui, "Near misses", &diagnosis.near_misses, explorer);
    remarks(ui, "NaN and Inf that did no harm", &diagnosis.harmless, explorer);
}

fn spikes(ui: &mut Ui, spikes: &[Spike], explorer: &mut Explorer) {
    if !spikes.is_empty() {
        section(ui, "Spikes");
    }
    for spike in spikes {
        dim(ui, format!("Step {}: {}", spike.step, spike.text));
        spike.rows.iter().for_each(|rows| _ = dim(ui, format!("Mostly from {}", rows.text())));
        let began = spike.began.iter().map(|place| ("Grew first in", place));
        for (role, place) in began.chain(spike.batch.iter().map(|batch| ("Batch from", &batch.place))) {
            if op_link(ui, role, place, "").clicked() {
                explorer.go_on(spike.rank, place.event);
            }
        }
    }
}

fn others(ui: &mut Ui, diagnosis: &Diagnosis, chosen: &mut Option<usize>) {
    section(ui, "Other failures");
    for listed in diagnosis.failures.iter().filter(|listed| !listed.shown).take(MOST_FAILURES) {
        let ((mut line, response), colours) = (row(ui, ROW_HEIGHT, false, || listed.harm.clone()), palette(ui));
        badge(ui.painter(), &mut line, &format!("#{}", listed.number), colours.dim, 10.0);
        Ink(regular(12.0), colours.accent).left(ui.painter(), &mut line, &listed.place.short_line());
        Ink(regular(12.0), colours.dim).left(ui.painter(), &mut line, &listed.harm);
        *chosen = if response.on_hover_text(&listed.harm).clicked() { Some(listed.number) } else { *chosen };
    }
}

/// `chosen` is the number of the failure to explain.
pub fn show(
    ui: &mut Ui,
    answer: Option<&Answer>,
    explorer: &mut Explorer,
    chosen: &mut Option<usize>,
    requests: &mut Vec<Request>,
) {
    let failure = answer.and_then(|answer| answer.as_ref().ok()?.failure.as_ref());
    section_with(ui, "Diagnosis", |ui| {
        if let Some(Failure { harm, place, explanation, .. }) = failure.filter(|_| link(ui, "Copy").clicked()) {
            let (op, line) = (place.op.as_deref().unwrap_or("no op"), place.short_line());
            ui.ctx().copy_text(format!("{harm}\nstep {}, {}: {op} at {line}\n{explanation}", place.step, place.phase));
        }
    });
    let diagnosis = match answer {
        None => return remark(ui, "Looking for the cause…"),
        Some(Err(error)) => return advice(ui, "No answer", &error.to_string(), palette(ui).warning),
        Some(Ok(diagnosis)) => diagnosis,
    };
    match failure {
        Some(failure) => failed(ui, failure, explorer, requests),
        None => healthy(ui, diagnosis, explorer),
    }
    if let Some(account) = &diagnosis.memory {
        memory(ui, account, failure.and_then(|failure| failure.holders.as_deref()), explorer);
    }
    spikes(ui, &diagnosis.spikes, explorer);
    if diagnosis.failures.len() > 1 {
        others(ui, diagnosis, chosen);
    }
    for missing in &diagnosis.missing {
        advice(ui, "Incomplete", missing, palette(ui).warning);
    }
    diagnosis.notes.iter().for_each(|note| _ = dim(ui, note));
}
