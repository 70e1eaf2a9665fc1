//! An open trace: its diagnosis, its panes, and keeping up with a run that is still recording.

use crate::explorer::Explorer;
use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use crate::panes::{self, diagnosis::Answer, diff::Comparison};
use crate::request::Request;
use crate::theme::palette;
use crate::widgets::side_width;
use crate::{Options, Pane};
use egui::{CentralPanel, Frame, Panel, Ui};
use gradtape_debugger::Run;
use gradtape_debugger::diagnose::{Failure, Question, Verdict, diagnose};
use gradtape_debugger::timeline::{latest_trained_pass, pass_index};
use gradtape_recorder::format::EventId;
use gradtape_recorder::remote;
use std::sync::Arc;
use std::time::Duration;

const FOLLOW_SECONDS: f64 = 1.0;

pub struct Session {
    pub explorer: Explorer,
    pub pane: Pane,
    pub answer: Option<Arc<Answer>>,
    pub comparison: Option<Comparison>,
    pub is_following: bool,
    pub values: panes::values::ValuesPane,
    pub graph: panes::graph::GraphPane,
    /// Counting from 1.
    pub failure: Option<usize>,
    /// The user has chosen the pane, so no answer changes it.
    keeps_pane: bool,
    /// The failure that the selection last went to, or `Some(None)` for the end of a healthy run.
    shown: Option<Option<(u32, EventId)>>,
    /// The op, with its rank, and the step that were asked for, until the selection has gone there.
    asked: (Option<(Option<u32>, EventId)>, Option<u64>),
    layers: panes::layers::LayersPane,
    ops: panes::ops::OpList,
    inspector: panes::inspector::Inspector,
    timeline: panes::timeline::Timeline,
    memory: panes::memory::MemoryPane,
    facts: panes::run::RunPane,
    answers: Job<(Same<Run>, Option<usize>), Answer>,
    /// The number of the latest look at a growing trace, and when it ended.
    look: (u64, f64),
    growth: Job<u64, Option<Arc<Run>>>,
    /// Whether to seek forwards, while the next non-finite op is being sought.
    seeking: Option<bool>,
    seek: Job<(u32, EventId, bool), Option<EventId>>,
}

fn failure_of(answer: &Option<Arc<Answer>>) -> Option<&Failure> {
    answer.as_deref()?.as_ref().ok()?.failure.as_ref()
}

impl Session {
    pub fn new(run: Arc<Run>, options: &Options, may_follow: bool) -> Session {
        Session {
            is_following: may_follow && can_grow(&run),
            explorer: Explorer::new(run),
            pane: options.pane.unwrap_or(Pane::Graph),
            keeps_pane: options.pane.is_some(),
            failure: options.failure,
            answer: None,
            comparison: None,
            shown: None,
            values: panes::values::ValuesPane::new(options.python.clone()),
            graph: Default::default(),
            asked: (options.op.map(|op| (options.rank, op)), options.step),
            layers: Default::default(),
            ops: Default::default(),
            inspector: Default::default(),
            timeline: Default::default(),
            memory: Default::default(),
            facts: Default::default(),
            answers: Job::default(),
            look: (0, 0.0),
            growth: Job::default(),
            seeking: None,
            seek: Job::default(),
        }
    }

    pub fn compare_with(&mut self, other: Arc<Run>, pane: Option<Pane>) {
        self.comparison = Some(Comparison::new([Arc::clone(&self.explorer.run), other]));
        (self.pane, self.keeps_pane) = (pane.unwrap_or(Pane::Diff), true);
    }

    /// Its own, and any that it is compared with.
    pub fn runs(&self) -> Vec<Arc<Run>> {
        [&self.explorer.run].into_iter().chain(self.comparison.as_ref().map(Comparison::second)).cloned().collect()
    }

    fn go_to_answer(&mut self) {
        let explorer = &mut self.explorer;
        match failure_of(&self.answer) {
            Some(failure) => explorer.show_failure(failure.rank, &failure.place, failure.flag(), failure.trail.clone()),
            None => explorer.go_to_pass(explorer.rank, latest_trained_pass(explorer.rank())),
        }
    }

    fn update_answer(&mut self, pool: &Pool) {
        let (run, failure) = (Arc::clone(&self.explorer.run), self.failure);
        let key = (Same::as_(&run), failure);
        let ask = move |_: &dyn Fn() -> bool| diagnose(&run, &Question { failure, ..Question::default() });
        let Some(answer) = self.answers.want(pool, key, ask) else { return };
        let is_oom = matches!(&*answer, Ok(diagnosis) if diagnosis.verdict == Verdict::Oom);
        self.answer = Some(answer);
        let found = failure_of(&self.answer).map(|failure| (failure.rank, failure.place.event));
        if self.shown.replace(found) != Some(found) {
            self.go_to_answer();
            self.pane = if is_oom && !self.keeps_pane { Pane::Memory } else { self.pane };
        }
    }

    /// From the answer, and one move at a time, since a move to another step keeps to the selected op.
    fn go_where_asked(&mut self, pool: &Pool) {
        let explorer = &mut self.explorer;
        if self.answer.is_none() || explorer.is_loading() || self.asked == (None, None) {
            return;
        }
        match self.asked.0.take() {
            Some((rank, op)) => explorer.go_on(rank.unwrap_or(explorer.rank), op),
            None => {
                let events = self.asked.1.take().and_then(|step| explorer.rank().steps.events_in(step));
                let is_elsewhere = |events: &std::ops::Range<EventId>| !events.contains(&explorer.event);
                let pass = events.filter(is_elsewhere).map(|events| pass_index(explorer.rank(), events.start));
                pass.into_iter().for_each(|pass| explorer.go_to_pass(explorer.rank, pass));
            }
        }
        pool.unsettle();
    }

    /// The selection stays at the newest step, unless the user has taken it elsewhere or the run has failed.
    fn follow(&mut self, ui: &Ui, pool: &Pool) {
        let now = ui.input(|input| input.time);
        ui.ctx().request_repaint_after(Duration::from_secs_f64(FOLLOW_SECONDS));
        if now < self.look.1 + FOLLOW_SECONDS || pool.is_waiting() {
            return;
        }
        let old = Arc::clone(&self.explorer.run);
        let reopen = move |_: &dyn Fn() -> bool| {
            old.trace.check_connection().ok()?;
            remote::open(&old.trace.path).ok().filter(|trace| trace.bytes != old.trace.bytes)?;
            Run::open(&old.trace.path, Some(old.attempt)).ok().filter(|run| !run.ranks.is_empty()).map(Arc::new)
        };
        let Some(grown) = self.growth.want(&Pool::new(ui.ctx()), self.look.0, reopen) else { return };
        self.look = (self.look.0 + 1, now);
        let Some(run) = &*grown else { return };
        let explorer = &mut self.explorer;
        let was_newest = pass_index(explorer.rank(), explorer.event) >= latest_trained_pass(explorer.rank());
        (explorer.run, self.is_following) = (Arc::clone(run), can_grow(run));
        if was_newest && failure_of(&self.answer).is_none() {
            explorer.go_to_pass(explorer.rank, latest_trained_pass(explorer.rank()));
        }
        pool.unsettle();
    }

    fn update_seek(&mut self, pool: &Pool, requests: &mut Vec<Request>) {
        let Some(forwards) = self.seeking.filter(|_| !self.explorer.is_loading()) else { return };
        let Some(selection) = self.explorer.selection.clone() else { return self.seeking = None };
        let (source, key) = (self.explorer.source(), (self.explorer.rank, selection.op(), forwards));
        let seek = move |wanted: &dyn Fn() -> bool| selection.sheet.next_bad(source.rank(), key.1, forwards, wanted);
        match self.seek.want(pool, key, seek).as_deref() {
            None => return,
            Some(Some(op)) => self.explorer.go(*op),
            Some(None) => {
                let side = if forwards { "later" } else { "earlier" };
                requests.push(Request::Tell(format!("No {side} op gave a NaN or an Inf.")));
            }
        }
        self.seeking = None;
    }

    /// What it is busy with, where no pane shows that.
    pub fn doing(&self) -> Option<&'static str> {
        self.seeking.map(|_| "Looking through the steps for a NaN or an Inf…")
    }

    pub fn obey(&mut self, command: Command) {
        if let Some(comparison) = self.comparison.as_mut().filter(|_| self.pane == Pane::Diff)
            && !matches!(command, Command::Show(_))
        {
            if !matches!(command, Command::Search | Command::NonFinite(_) | Command::Element(_)) {
                return comparison.obey(command);
            }
            // These need the panes of one run.
            let (rank, event) = comparison.place_in_first();
            self.explorer.go_on(rank, event);
            self.pane = Pane::Graph;
        }
        let explorer = &mut self.explorer;
        self.seeking = None;
        match command {
            Command::Cause => self.go_to_answer(),
            Command::Op(forwards) => self.ops.neighbour(explorer, forwards).into_iter().for_each(|op| explorer.go(op)),
            Command::NonFinite(forwards) => self.seeking = Some(forwards),
            Command::Search => self.ops.wants_focus = true,
            Command::Element(forwards) if self.pane == Pane::Values => self.values.step_to_bad(forwards),
            // It opens on the first bad element.
            Command::Element(_) => (self.pane, self.keeps_pane) = (Pane::Values, true),
            Command::Show(pane) if pane != Pane::Diff || self.comparison.is_some() => {
                (self.pane, self.keeps_pane) = (pane, true);
            }
            Command::Fit | Command::Zoom(_) | Command::Collapse => self.graph.obey(command, explorer),
            _ => explorer.obey(command),
        }
    }

    pub fn show(&mut self, ui: &mut Ui, pool: &Pool, requests: &mut Vec<Request>) {
        self.update_answer(pool);
        self.update_seek(pool, requests);
        if let Some(comparison) = self.comparison.as_mut().filter(|_| self.pane == Pane::Diff) {
            return comparison.show(ui, pool);
        }
        self.explorer.update(pool);
        self.go_where_asked(pool);
        if self.is_following {
            self.follow(ui, pool);
        }
        let before = (self.explorer.event, self.failure);
        let (colours, window) = (palette(ui), ui.available_size());
        let padded = Frame::new().fill(colours.panel).inner_margin(egui::vec2(12.0, 8.0));
        let side = side_width(window.x);
        let answer = self.answer.clone();
        let diagnosis = answer.as_deref().and_then(|answer| answer.as_ref().ok());
        Panel::bottom("timeline").frame(padded).resizable(false).show(ui, |ui| {
            let height = (window.y * 0.115).clamp(84.0, 130.0);
            self.timeline.show(ui, pool, height, &mut self.explorer, diagnosis);
        });
        Panel::left("answer").frame(padded).default_size(side).size_range(220.0..=window.x * 0.4).show(ui, |ui| {
            // In a low window the answer comes first, and the list keeps only its search box.
            let room = ui.available_height();
            let most = if self.ops.is_raised { room * 0.2 } else { (room * 0.68).max(560.0).min(room - 100.0) };
            let area = egui::ScrollArea::vertical().id_salt("diagnosis").max_height(most);
            area.show(ui, |ui| {
                panes::diagnosis::show(ui, answer.as_deref(), &mut self.explorer, &mut self.failure, requests)
            });
            ui.add_space(4.0);
            ui.separator();
            self.ops.show(ui, pool, &mut self.explorer, requests);
        });
        Panel::right("inspector").frame(padded).default_size(side).size_range(240.0..=window.x * 0.4).show(ui, |ui| {
            let values = Some((&mut self.values, self.pane != Pane::Values));
            self.inspector.show(ui, pool, &mut self.explorer, values, requests);
        });
        let margin = if self.pane == Pane::Graph { 0.0 } else { 14.0 };
        CentralPanel::default().frame(Frame::new().fill(colours.canvas).inner_margin(margin)).show(ui, |ui| match self
            .pane
        {
            Pane::Graph | Pane::Diff => self.graph.show(ui, pool, &mut self.explorer),
            Pane::Values => self.values.show(ui, pool, &self.explorer, requests),
            Pane::Memory => self.memory.show(ui, pool, &mut self.explorer, diagnosis),
            Pane::Layers => self.layers.show(ui, pool, &mut self.explorer, requests),
            Pane::Run => self.facts.show(ui, pool, &mut self.explorer, requests),
        });
        // A click in one pane is for the others to show.
        if (self.explorer.event, self.failure) != before {
            pool.unsettle();
        }
    }
}

pub fn can_grow(run: &Run) -> bool {
    run.ranks.iter().any(|rank| rank.end.is_none()) && run.trace.is_folder
}
