//! Two runs side by side, at the op where they part.

use super::diagnosis::{Answer, headline};
use super::graph::GraphPane;
use super::inspector::Inspector;
use super::timeline::Timeline;
use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use crate::theme::{palette, strong};
use crate::widgets::{card, code, dim, facts, notice, op_link, pill, section};
use egui::{CentralPanel, Frame, Panel, RichText, ScrollArea, Ui, UiBuilder, vec2};
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_debugger::diff::{Diff, Likeness, Parting, Tolerance, diff, partners};
use gradtape_debugger::timeline::pass_index;
use gradtape_debugger::words::counted;
use gradtape_debugger::{Error, Run};
use gradtape_recorder::format::EventId;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const NAMES: [&str; 2] = ["A", "B"];
const LEAST_HEIGHT_WITH_TIMELINE: f32 = 800.0;

type Compared = Result<Diff, Error>;

struct Side {
    title: String,
    explorer: Explorer,
    graph: GraphPane,
    inspector: Inspector,
    timeline: Timeline,
    answer: Job<(), Answer>,
}

pub struct Comparison {
    sides: [Side; 2],
    ignores_rounding: bool,
    diffs: Job<bool, Compared>,
    shown: Option<Same<Compared>>,
    /// A key has moved A, and B has yet to follow.
    lags: bool,
    pairs: Job<([u32; 2], u64), Vec<[EventId; 2]>>,
}

/// As much of a path's end as tells the two apart. Both are often `run.tape`.
fn title(path: &Path, [a, b]: &[PathBuf; 2]) -> String {
    let shared = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
    let skipped = path.iter().count().saturating_sub(shared + 1);
    PathBuf::from_iter(path.iter().skip(skipped)).display().to_string()
}

impl Side {
    fn answer(&mut self, pool: &Pool) -> Option<Arc<Answer>> {
        let run = Arc::clone(&self.explorer.run);
        self.answer.want(pool, (), move |_| diagnose(&run, &Question::default()))
    }

    fn ending(&mut self, ui: &mut Ui, pool: &Pool, name: &str) {
        let (answer, colours) = (self.answer(pool), palette(ui));
        let Some(Ok(diagnosis)) = answer.as_deref() else { return };
        let failure = diagnosis.failure.as_ref();
        let (words, colour) =
            failure.map_or((diagnosis.clean_bill(), colours.good), |failure| (&failure.harm, colours.bad));
        card(ui, None, |ui| {
            ui.label(RichText::new(format!("{name}: {words}")).font(strong(12.5)).color(colour));
            let Some(failure) = failure else { return };
            if op_link(ui, "Began at", &failure.place, &format!("step {}", failure.place.step)).clicked() {
                self.explorer.show_failure(failure.rank, &failure.place, "cause", failure.trail.clone());
            }
            dim(ui, &failure.explanation);
        });
    }

    fn show(&mut self, ui: &mut Ui, pool: &Pool, name: &str) {
        let colours = palette(ui);
        let padded = Frame::new().fill(colours.panel).inner_margin(vec2(12.0, 6.0));
        self.explorer.update(pool);
        Panel::top("name").frame(padded).resizable(false).show(ui, |ui| {
            ui.horizontal(|ui| {
                pill(ui, name, colours.accent);
                ui.label(RichText::new(&self.title).font(strong(13.0)))
                    .on_hover_text(self.explorer.run.trace.path.display().to_string());
            });
        });
        if ui.available_height() > LEAST_HEIGHT_WITH_TIMELINE {
            let answer = self.answer(pool);
            let diagnosis = answer.as_deref().and_then(|answer| answer.as_ref().ok());
            Panel::bottom("timeline").frame(padded).resizable(false).show(ui, |ui| {
                ui.add_space(4.0);
                self.timeline.show(ui, pool, 90.0, &mut self.explorer, diagnosis);
            });
        }
        Panel::bottom("op").frame(padded).resizable(true).default_size(ui.available_height() * 0.36).show(ui, |ui| {
            self.inspector.show(ui, pool, &mut self.explorer, None, &mut Vec::new());
        });
        self.graph.show(ui, pool, &mut self.explorer);
    }
}

impl Comparison {
    pub fn second(&self) -> &Arc<Run> {
        &self.sides[1].explorer.run
    }

    pub fn new(runs: [Arc<Run>; 2]) -> Comparison {
        let paths = runs.each_ref().map(|run| run.trace.path.clone());
        let side = |run: Arc<Run>| Side {
            title: title(&run.trace.path, &paths),
            explorer: Explorer::new(run),
            graph: GraphPane::default(),
            inspector: Inspector::default(),
            timeline: Timeline::default(),
            answer: Job::default(),
        };
        Comparison {
            sides: runs.map(side),
            ignores_rounding: false,
            diffs: Job::default(),
            shown: None,
            lags: false,
            pairs: Job::default(),
        }
    }

    /// A run that lacks the op shows the same step.
    fn go_to(&mut self, parting: Option<&Parting>) {
        for (index, Side { explorer, .. }) in self.sides.iter_mut().enumerate() {
            match parting.map(|parting| (parting, [&parting.a, &parting.b][index])) {
                Some((parting, Some(side))) => explorer.show_failure(parting.rank, &side.place, "differs", Vec::new()),
                Some((parting, None)) => {
                    let events = explorer.rank().steps.events_in(parting.place.step);
                    let pass = events.map_or(usize::MAX, |events| pass_index(explorer.rank(), events.start));
                    explorer.go_to_pass(parting.rank, pass);
                }
                None => explorer.go_to_pass(explorer.rank, 0),
            }
        }
    }

    /// The rank and the event that A shows.
    pub fn place_in_first(&self) -> (u32, EventId) {
        (self.sides[0].explorer.rank, self.sides[0].explorer.event)
    }

    pub fn obey(&mut self, command: Command) {
        self.shown.take_if(|_| command == Command::Cause);
        self.sides.iter_mut().for_each(|Side { explorer, graph, .. }| graph.obey(command, explorer));
        if !matches!(command, Command::Cause | Command::Fit | Command::Zoom(_) | Command::Collapse) {
            self.sides[0].explorer.obey(command);
            self.lags = true;
        }
    }

    /// Takes B to the partner of A's op, or of the latest before it that has one.
    fn catch_up(&mut self, pool: &Pool) {
        let [a, b] = self.sides.each_mut().map(|side| &mut side.explorer);
        if !self.lags || a.is_loading() {
            return;
        }
        let (step, sources) = (a.rank().steps.step_of(a.event), [a.source(), b.source_on(a.rank)]);
        let ranks = sources.each_ref().map(|source| source.rank().number);
        let align = move |_: &dyn Fn() -> bool| partners(sources.each_ref().map(|source| source.rank()), step);
        let Some(pairs) = self.pairs.want(pool, (ranks, step), align) else { return };
        let nearest = pairs.get(pairs.partition_point(|[own, _]| *own <= a.event).saturating_sub(1));
        nearest.into_iter().for_each(|[_, partner]| b.go_on(ranks[1], *partner));
        self.lags = false;
        pool.unsettle();
    }

    fn summary(&mut self, ui: &mut Ui, diff: &Diff) {
        let (colours, agreed) = (palette(ui), counted(diff.agreed, "op"));
        let moment =
            diff.parting.as_ref().map(|at| format!("step {}, {}", at.place.step, at.place.phase)).unwrap_or_default();
        match diff.result {
            Likeness::Identical => headline(ui, "Identical.", colours.good),
            Likeness::Close => headline(ui, &format!("Close. They first differ at {moment}."), colours.good),
            Likeness::Different => headline(ui, &format!("The runs part at {moment}."), colours.bad),
        }
        dim(
            ui,
            format!(
                "{agreed} agreed. A ran {} that B did not, and B {} that A did not.",
                diff.unpaired[0], diff.unpaired[1]
            ),
        );
        if let Some(parting) = &diff.parting {
            for (name, side) in NAMES.into_iter().zip([&parting.a, &parting.b]) {
                if side.as_ref().is_some_and(|side| op_link(ui, &format!("In {name}"), &side.place, "").clicked()) {
                    self.go_to(Some(parting));
                }
            }
            ui.label(RichText::new(&parting.explanation).size(12.5).line_height(Some(17.5)));
            card(ui, None, |ui| {
                dim(ui, parting.place.short_line());
                code(ui, parting.place.source.as_deref().unwrap_or_default().trim());
            });
        }
        section(ui, "What differs in the environments");
        if diff.environment.is_empty() {
            dim(ui, "Nothing that was recorded.");
        }
        for fact in &diff.environment {
            card(ui, None, |ui| {
                ui.label(RichText::new(&fact.name).font(strong(12.0)));
                facts(ui, 14.0, NAMES.into_iter().zip([&fact.a, &fact.b].map(|it| it.as_deref().unwrap_or("(none)"))));
            });
        }
        diff.notes.iter().for_each(|note| _ = dim(ui, note));
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool) {
        let ([a, b], colours) = ([0, 1].map(|side| Arc::clone(&self.sides[side].explorer.run)), palette(ui));
        let tolerance = self.ignores_rounding.then_some(Tolerance::Auto);
        let compared = self.diffs.want(pool, self.ignores_rounding, move |_| diff(&a, &b, tolerance, |_, _| {}));
        let result = compared.as_deref().and_then(|compared| compared.as_ref().ok());
        if let Some(compared) = compared.as_ref().filter(|it| self.shown != Some(Same::as_(it))) {
            self.shown = Some(Same::as_(compared));
            self.go_to(result.and_then(|diff| diff.parting.as_ref()));
        }
        let (padded, width) = (Frame::new().fill(colours.panel).inner_margin(vec2(12.0, 8.0)), ui.available_width());
        Panel::left("parting").frame(padded).default_size(crate::widgets::side_width(width)).show(ui, |ui| {
            ScrollArea::vertical().auto_shrink(false).show(ui, |ui| {
                crate::widgets::section_with(ui, "Diff", |ui| {
                    _ = ui.checkbox(&mut self.ignores_rounding, "Ignore rounding")
                });
                match compared.as_deref() {
                    Some(Ok(diff)) => self.summary(ui, diff),
                    Some(Err(error)) => _ = ui.label(error.to_string()),
                    None => {}
                }
                section(ui, "How each run ended");
                self.sides.iter_mut().zip(NAMES).for_each(|(side, name)| side.ending(ui, pool, name));
            });
        });
        CentralPanel::default().frame(Frame::new().fill(colours.canvas)).show(ui, |ui| {
            if compared.is_none() {
                return notice(ui, "Comparing the runs, op by op…");
            }
            let (left, right) = ui.max_rect().split_left_right_at_fraction(0.5);
            for ((side, rect), name) in self.sides.iter_mut().zip([left, right]).zip(NAMES) {
                side.show(&mut ui.new_child(UiBuilder::new().id_salt(name).max_rect(rect)), pool, name);
            }
            ui.painter().vline(right.left(), right.y_range(), (1.0, colours.border));
        });
        self.catch_up(pool);
    }
}
