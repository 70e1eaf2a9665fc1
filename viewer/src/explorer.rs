//! One run, and the one op in it that every pane is about.

use crate::job::{Job, Pool, Same};
use crate::keys::Command;
use gradtape_debugger::graph::{Sheet, View};
use gradtape_debugger::inspect::Detail;
use gradtape_debugger::timeline::neighbouring_step;
use gradtape_debugger::{Place, Run};
use gradtape_recorder::format::{EventId, Stream};
use gradtape_recorder::read::Rank;
use std::ops::Range;
use std::sync::Arc;

const MOST_REMEMBERED: usize = 200;

/// Where the selection is going, once the sheet that holds the event is there.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// The op at this event, or the nearest.
    Op(EventId),
    /// The op that is selected now, in the pass that begins here.
    Pass(EventId),
}

#[derive(Clone)]
pub struct Selection {
    pub sheet: Arc<Sheet>,
    pub row: u32,
}

impl Selection {
    pub fn op(&self) -> EventId {
        self.sheet.row(self.row).id
    }
}

pub struct Explorer {
    /// It has at least one rank.
    pub run: Arc<Run>,
    pub rank: u32,
    /// `None` until the first sheet is there, and in a step whose ops are gone.
    pub selection: Option<Selection>,
    /// An event of the step on show.
    pub event: EventId,
    pub view: View,
    /// Counts the changes of selection, so that each pane can follow in its own time.
    pub moves: u64,
    pub detail: Option<Arc<Option<Detail>>>,
    /// The rank of the failure on show, the op where it began, and the ops that carried it.
    failure: Option<(u32, EventId, Vec<EventId>)>,
    /// The word for the op where it began.
    pub flag: &'static str,
    goal: Option<Goal>,
    /// The op to look for in another step. It outlasts steps that lack it.
    sought: Option<Selection>,
    /// A key that was pressed before the selected op's neighbours were known.
    deferred: Option<Command>,
    earlier: Vec<(u32, EventId)>,
    sheets: Job<(u32, Range<EventId>), Sheet>,
    details: Job<(Same<Sheet>, u32), Option<Detail>>,
}

/// A rank of a run, which a job can take along.
#[derive(Clone)]
pub struct Source {
    pub run: Arc<Run>,
    number: u32,
}

impl Source {
    pub fn rank(&self) -> &Rank {
        rank_of(&self.run, self.number)
    }
}

fn rank_of(run: &Run, number: u32) -> &Rank {
    run.rank(Some(number)).unwrap_or(&run.ranks[0])
}

impl Explorer {
    pub fn new(run: Arc<Run>) -> Explorer {
        Explorer {
            rank: run.ranks[0].number,
            run,
            selection: None,
            event: EventId(0),
            view: View::default(),
            moves: 0,
            detail: None,
            failure: None,
            flag: "",
            goal: None,
            sought: None,
            deferred: None,
            earlier: Vec::new(),
            sheets: Job::default(),
            details: Job::default(),
        }
    }

    pub fn rank(&self) -> &Rank {
        rank_of(&self.run, self.rank)
    }

    pub fn source(&self) -> Source {
        self.source_on(self.rank)
    }

    /// Of the first rank, if the run lacks this one.
    pub fn source_on(&self, rank: u32) -> Source {
        Source { run: Arc::clone(&self.run), number: rank_of(&self.run, rank).number }
    }

    pub fn is_loading(&self) -> bool {
        self.goal.is_some()
    }

    /// Lights a failure's path, and closes every group that is not on the way to it.
    pub fn show_failure(&mut self, rank: u32, place: &Place, flag: &'static str, trail: Vec<EventId>) {
        (self.failure, self.flag) = (Some((rank, place.event, trail)), flag);
        self.view.open.clear();
        self.go_on(rank, place.event);
    }

    /// The op where the failure on show began, if that was on this rank.
    pub fn cause(&self) -> Option<EventId> {
        self.failure.as_ref().filter(|(rank, ..)| *rank == self.rank).map(|(_, op, _)| *op)
    }

    pub fn go(&mut self, event: EventId) {
        self.go_on(self.rank, event);
    }

    pub fn go_on(&mut self, rank: u32, event: EventId) {
        self.depart(rank, Goal::Op(event));
    }

    /// `pass` is an index into the rank's passes.
    pub fn go_to_pass(&mut self, rank: u32, pass: usize) {
        let passes = rank_of(&self.run, rank).steps.passes();
        let first = passes.get(pass).or(passes.last()).map_or(EventId(0), |numbered| numbered.pass.first_event);
        self.depart(rank, Goal::Pass(first));
    }

    fn go_back(&mut self) {
        if let Some((rank, event)) = self.earlier.pop() {
            (self.rank, self.event, self.goal) = (rank, event, Some(Goal::Op(event)));
        }
    }

    /// Follows the keys that lead from one op to another, and ignores the rest.
    pub fn obey(&mut self, command: Command) {
        let (detail, trail) = (self.own_detail(), &self.view.trail);
        let goal = match (command, detail) {
            (Command::Back, _) => return self.go_back(),
            (Command::Step(forwards), _) => {
                let pass = neighbouring_step(self.rank(), self.event, forwards);
                return pass.into_iter().for_each(|pass| self.go_to_pass(self.rank, pass));
            }
            (Command::Harm, _) => trail.last().copied(),
            (Command::Op(forwards), _) => self.selection.as_ref().and_then(|it| it.sheet.neighbour(it.row, forwards)),
            (Command::Derivative | Command::Producer | Command::Consumer, None) => {
                return self.deferred = Some(command);
            }
            (Command::Derivative, Some(detail)) => {
                detail.forward.as_ref().or(detail.backward.first()).map(|it| it.event)
            }
            (Command::Producer, Some(detail)) => {
                let writer = detail.likeliest_writer().map(|(rank, place)| (rank, place.event));
                return writer.into_iter().for_each(|(rank, op)| self.go_on(rank, op));
            }
            (Command::Consumer, Some(detail)) => {
                let on_trail = detail.readers.iter().find(|reader| trail.contains(&reader.event));
                on_trail.or(detail.readers.first()).map(|place| place.event)
            }
            _ => None,
        };
        goal.into_iter().for_each(|op| self.go(op));
    }

    fn depart(&mut self, rank: u32, goal: Goal) {
        if self.goal.is_none() && self.selection.is_some() && self.earlier.last() != Some(&(self.rank, self.event)) {
            self.earlier.drain(..self.earlier.len().saturating_sub(MOST_REMEMBERED));
            self.earlier.push((self.rank, self.event));
        }
        let (Goal::Op(event) | Goal::Pass(event)) = goal;
        (self.rank, self.event, self.goal, self.deferred) = (rank, event, Some(goal), None);
    }

    /// Opens the groups around the selection, and those where the failure on show does its harm.
    pub fn reveal(&mut self, with_harm: bool) {
        let Some(Selection { sheet, row }) = &self.selection else { return };
        let harm = self.view.trail.last().filter(|_| with_harm).and_then(|&op| sheet.row_of(op));
        let groups = [*row].into_iter().chain(harm).flat_map(|row| sheet.groups_around(row));
        self.view.open.extend(groups.map(|group| group.key));
        self.view.view_op = sheet.row(*row).is_view.then_some(*row);
    }

    fn arrive(&mut self, goal: Goal, sheet: Arc<Sheet>) {
        let namesake = || self.sought.as_ref().and_then(|from| sheet.namesake(&from.sheet, from.row));
        let is_lacking = matches!(goal, Goal::Pass(_)) && self.sought.is_some() && namesake().is_none();
        let row = match goal {
            Goal::Op(event) => sheet.row_near(event),
            Goal::Pass(first) => {
                let pass_of = |event| self.rank().steps.pass_of(event).map(|numbered| numbered.number);
                let in_pass = |row: &u32| pass_of(sheet.row(*row).id) == pass_of(first);
                let first_in_pass = || sheet.row_near(first).map(|row| (row + 1).min(sheet.rows.len() as u32 - 1));
                namesake().filter(in_pass).or_else(|| sheet.first_of_interest().filter(in_pass)).or_else(first_in_pass)
            }
        };
        let is_tail = sheet.events.end >= self.rank().end_event() && sheet.events.start > EventId(0);
        let is_lost =
            || self.rank().gaps().iter().any(|it| it.stream == Stream::Events && it.ids.end > sheet.events.start.0);
        if row.is_none() && is_tail && self.event >= sheet.events.start && !is_lost() {
            // A program may fail, or end, after its last op.
            self.event = EventId(sheet.events.start.0 - 1);
            self.goal = Some(Goal::Op(self.event));
            return;
        }
        self.view.trail = self.failure.iter().filter(|it| it.0 == self.rank).flat_map(|it| it.2.clone()).collect();
        self.selection = row.map(|row| Selection { sheet, row });
        if !is_lacking {
            self.sought = self.selection.clone();
        }
        self.event = self.selection.as_ref().map_or(self.event, Selection::op);
        (self.goal, self.moves) = (None, self.moves + 1);
        self.reveal(self.view.open.is_empty());
    }

    /// Once a frame, before any pane.
    pub fn update(&mut self, pool: &Pool) {
        if let Some(goal) = self.goal {
            let (source, window) = (self.source(), Sheet::window(self.rank(), self.event));
            let key = (self.rank, window.clone());
            if let Some(sheet) = self.sheets.want(pool, key, move |_| Sheet::load(source.rank(), window)) {
                self.arrive(goal, sheet);
                pool.unsettle();
            }
        }
        self.detail = self.selection.clone().and_then(|selection| {
            let (run, key) = (Arc::clone(&self.run), (Same::as_(&selection.sheet), selection.row));
            self.details.latest(pool, key, move |wanted| Detail::of(&run, &selection.sheet, selection.op(), wanted))
        });
        if let Some(command) = self.deferred.filter(|_| self.own_detail().is_some()) {
            self.deferred = None;
            self.obey(command);
            pool.unsettle();
        }
    }

    /// Of the selected op itself, and not of the one before.
    pub fn own_detail(&self) -> Option<&Detail> {
        let detail = self.detail.as_deref()?.as_ref()?;
        (detail.rank == self.rank && detail.place.event == self.event).then_some(detail)
    }
}
