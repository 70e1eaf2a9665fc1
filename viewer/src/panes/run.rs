//! The run as a whole: its errors, what the trace holds, and the environment that it was recorded in.

use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::request::Request;
use crate::theme::{palette, strong};
use crate::widgets::{card, code, dim, facts, link, section, section_with, size};
use egui::{RichText, ScrollArea, Ui};
use gradtape_debugger::Run;
use gradtape_debugger::info::{Info, info};
use gradtape_debugger::words::{counted, number, ranges};
use gradtape_recorder::format::{Raised, Summary};
use std::sync::Arc;

const MOST_LISTED: usize = 20;
const NAME_WIDTH: f32 = 210.0;

#[derive(Default)]
pub struct RunPane(Job<Same<Run>, (Info, Errors)>);

/// Each with its rank.
type Errors = Vec<(u32, Raised)>;

fn errors_of(run: &Run) -> Errors {
    let records = run.ranks.iter().flat_map(|rank| rank.summary.iter().map(|record| (rank.number, record)));
    let errors = records
        .filter_map(|(rank, it)| if let Summary::Error(raised) = it { Some((rank, raised.clone())) } else { None });
    errors.rev().take(MOST_LISTED).collect()
}

fn error(ui: &mut Ui, rank: u32, raised: &Raised, explorer: &mut Explorer) {
    let (colours, run) = (palette(ui), Arc::clone(&explorer.run));
    let Ok(own) = run.rank(Some(rank)) else { return };
    card(ui, Some(colours.bad), |ui| {
        ui.horizontal_wrapped(|ui| {
            ui.label(RichText::new(&raised.class).font(strong(13.0)).color(colours.bad));
            let caught = if raised.caught { ", caught by the program" } else { "" };
            dim(ui, format!("in step {} on rank {rank}{caught}", own.steps.step_of(raised.before)));
            if link(ui, "Go to where it was raised").clicked() {
                explorer.go_on(rank, raised.op.unwrap_or(raised.before));
            }
        });
        code(ui, raised.message.trim());
        if let Some(fault) = &raised.device {
            let lasting =
                if fault.sticky { "Every later call on the device fails too." } else { "The device could go on." };
            dim(ui, format!("{} status {}. {lasting}", fault.library, fault.code));
            if let Some(op) =
                fault.last_finished.filter(|_| link(ui, "Go to the last op known to have finished").clicked())
            {
                explorer.go_on(rank, op);
            }
        }
        for frame in raised.stack.into_iter().flat_map(|stack| own.names.frames(stack)).take(MOST_LISTED) {
            dim(ui, format!("{}:{}   {}", frame.file, frame.line, frame.source.trim()));
        }
    });
}

fn overview(ui: &mut Ui, info: &Info, run: &Run, requests: &mut Vec<Request>) {
    section(ui, "The trace");
    let holds = [(info.steps, "step"), (info.ops, "op"), (info.ranks as u64, "rank")].map(|(n, noun)| counted(n, noun));
    let replayable = if info.replayable_steps.is_empty() { "none".to_owned() } else { ranges(&info.replayable_steps) };
    let rows = [
        ("path", run.trace.path.display().to_string()),
        ("holds", holds.join(", ")),
        ("size", format!("{}, format {}", size(info.bytes), info.format)),
        (
            "recorded",
            format!("for {} s, by gradtape {}", number(info.seconds), info.gradtape.as_deref().unwrap_or("?")),
        ),
        ("complete", if info.complete { "yes" } else { "no" }.to_owned()),
        ("steps that replay", replayable),
    ];
    card(ui, None, |ui| facts(ui, NAME_WIDTH, rows.iter().map(|(name, value)| (*name, value.as_str()))));
    if info.attempts > 1 {
        ui.horizontal_wrapped(|ui| {
            for attempt in run.trace.attempts().rev().take(MOST_LISTED) {
                if crate::widgets::tab(ui, attempt == info.attempt, &format!("Attempt {attempt}")).clicked() {
                    requests.push(Request::Open(run.trace.path.clone(), Some(attempt)));
                }
            }
        });
    }
    let marks = info.marks.iter().rev().take(MOST_LISTED).map(|mark| format!("Step {}: {}", mark.step, mark.text));
    for (title, texts) in [("Missing", &info.missing), ("Notes", &info.notes), ("Latest marks", &marks.collect())] {
        if !texts.is_empty() {
            section(ui, title);
            card(ui, None, |ui| ui.label(texts.join("\n")));
        }
    }
}

impl RunPane {
    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, explorer: &mut Explorer, requests: &mut Vec<Request>) {
        let run = Arc::clone(&explorer.run);
        let Some(found) = self.0.latest(pool, Same::as_(&run), move |_| (info(&run), errors_of(&run))) else { return };
        ScrollArea::vertical().id_salt("run").auto_shrink(false).show(ui, |ui| {
            section(ui, "Errors");
            if found.1.is_empty() {
                dim(ui, "The program raised none.");
            }
            found.1.iter().for_each(|(rank, raised)| error(ui, *rank, raised, explorer));
            overview(ui, &found.0, &explorer.run, requests);
            let environment =
                || explorer.rank().environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            section_with(ui, "Environment", |ui| {
                if link(ui, "Copy").clicked() {
                    ui.ctx().copy_text(environment().map(|(name, value)| format!("{name}: {value}\n")).collect());
                }
            });
            card(ui, None, |ui| facts(ui, NAME_WIDTH, environment()));
        });
    }
}
