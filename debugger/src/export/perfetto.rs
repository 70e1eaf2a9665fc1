//! A timeline for Perfetto, in Chrome's JSON trace format.
//!
//! A trace has the time at which each pass ended, and none for an op. So the events of a pass are spread evenly over it.

use super::Excerpt;
use crate::describe::{device_name, label_text};
use crate::memory::{Change, Inventory, ancestors};
use crate::words::{non_finite, number};
use crate::{Node, STAMP};
use gradtape_recorder::format::{EventId, HarmKind, Summary};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

const STEPS_TRACK: u64 = 1;
const OPS_TRACK: u64 = 2;
const MOST_TENSORS_LISTED: usize = 8;
const DEEPEST_MODULE: usize = 32;

/// When each pass began and ended, in whole microseconds, so that slices still nest after any rounding.
struct Clock<'r> {
    rank: &'r Rank,
    passes: Vec<Range<u64>>,
}

impl<'r> Clock<'r> {
    fn new(rank: &'r Rank) -> Clock<'r> {
        let mut now = 0u64;
        let passes = rank.steps.passes().iter().map(|numbered| {
            let (start, pass) = (now, &numbered.pass);
            let events = pass.end_event.0.saturating_sub(pass.first_event.0);
            now = start.saturating_add(events).max((pass.seconds * 1e6) as u64);
            start..now
        });
        Clock { rank, passes: passes.collect() }
    }

    fn at(&self, event: EventId) -> u64 {
        let passes = self.rank.steps.passes();
        let index = passes.partition_point(|numbered| numbered.pass.end_event <= event);
        let Some((numbered, time)) = passes.get(index).zip(self.passes.get(index)) else {
            return self.passes.last().map_or(0, |last| last.end);
        };
        let [done, all] = [event, numbered.pass.end_event].map(|id| id.0.saturating_sub(numbered.pass.first_event.0));
        let elapsed = u128::from(time.end - time.start) * u128::from(done) / u128::from(all.max(1));
        time.start.saturating_add(elapsed as u64)
    }
}

struct Slice {
    time: Range<u64>,
    category: &'static str,
    name: String,
    details: Value,
}

/// One rank's part of the file.
struct Timeline<'r, 'w> {
    clock: Clock<'r>,
    out: &'w mut dyn Write,
}

fn op_details(node: &Node) -> Value {
    let place = node.place();
    let inputs = node.inputs.iter().take(MOST_TENSORS_LISTED).map(|input| {
        let label = node.label(&input.tensor).map(|label| format!(" ({})", label_text(label)));
        format!("{}{}", input.tensor.layout, label.unwrap_or_default())
    });
    let outputs = node.outputs.iter().take(MOST_TENSORS_LISTED).map(|output| {
        let holds = output.stats.map(|stats| match stats.is_finite() {
            true => format!(" {} to {}", number(stats.min), number(stats.max)),
            false => format!(" with {}", non_finite(&stats)),
        });
        format!("{}{}", output.tensor.layout, holds.unwrap_or_default())
    });
    let mut details = json!({
        "id": node.id.0,
        "line": place.short_line(),
        "source": place.source.as_deref().unwrap_or_default().trim(),
        "inputs": inputs.collect::<Vec<_>>().join(", "),
        "outputs": outputs.collect::<Vec<_>>().join(", "),
    });
    node.error.iter().for_each(|error| details["error"] = json!(error));
    details
}

/// An op's phase, and then each module around it, outermost first.
fn scopes(node: &Node) -> Vec<String> {
    let path = node.rank.names.site_module(node.site).map_or("", |module| &module.path);
    let modules = ancestors(path).filter(|_| !path.is_empty()).take(DEEPEST_MODULE).map(str::to_owned);
    [node.phase().name().to_owned()].into_iter().chain(modules).collect()
}

impl Timeline<'_, '_> {
    fn write(&mut self, kind: &str, track: u64, time: u64, mut event: Value) -> io::Result<()> {
        // Perfetto keeps the process 0 for the kernel's idle task, and takes a thread to have one process.
        let process = u64::from(self.clock.rank.number) + 1;
        (event["ph"], event["ts"]) = (kind.into(), time.into());
        (event["pid"], event["tid"]) = (process.into(), (1_000_000 * track + process).into());
        // Perfetto's parser loses its place in a string that ends with an escaped backslash.
        write!(self.out, ",\n{}", event.to_string().replace(r"\\", r"\u005c"))
    }

    fn slice(&mut self, track: u64, Slice { time, category, name, details }: Slice) -> io::Result<()> {
        let duration = time.end.saturating_sub(time.start);
        self.write("X", track, time.start, json!({"name": name, "cat": category, "dur": duration, "args": details}))
    }

    /// JSON has no NaN, so a counter leaves one out.
    fn counter(&mut self, name: &str, unit: &str, time: u64, value: Option<f64>) -> io::Result<()> {
        let Some(value) = value.filter(|value| value.is_finite()) else { return Ok(()) };
        self.write("C", STEPS_TRACK, time, json!({"name": name, "args": {unit: value}}))
    }

    fn names(&mut self) -> io::Result<()> {
        let process = format!("rank {}", self.clock.rank.number);
        self.write("M", STEPS_TRACK, 0, json!({"name": "process_name", "args": {"name": process}}))?;
        for (track, name) in [(STEPS_TRACK, "steps"), (OPS_TRACK, "ops, in order and not timed")] {
            self.write("M", track, 0, json!({"name": "thread_name", "args": {"name": name}}))?;
        }
        Ok(())
    }

    /// The summary is small, so this covers the whole run.
    fn steps(&mut self) -> io::Result<()> {
        let timed: Vec<_> = self.clock.rank.steps.passes().iter().zip(self.clock.passes.clone()).collect();
        for passes in timed.chunk_by(|(a, _), (b, _)| a.step == b.step) {
            let (time, name) =
                (passes[0].1.start..passes[passes.len() - 1].1.end, format!("step {}", passes[0].0.step));
            self.slice(STEPS_TRACK, Slice { time, category: "step", name, details: json!({}) })?;
            for (numbered, time) in passes {
                let pass = &numbered.pass;
                if passes.len() > 1 {
                    let name = format!("pass {}{}", numbered.number, if pass.skipped { ", skipped" } else { "" });
                    let slice = Slice { time: time.clone(), category: "pass", name, details: json!({}) };
                    self.slice(STEPS_TRACK, slice)?;
                }
                let figures =
                    [("loss", pass.loss), ("gradient norm", pass.gradient_norm), ("loss scale", pass.loss_scale)];
                figures.into_iter().try_for_each(|(name, value)| self.counter(name, "value", time.start, value))?;
            }
        }
        Ok(())
    }

    fn moments(&mut self) -> io::Result<()> {
        for record in &self.clock.rank.summary {
            let (event, category, name, text) = match record {
                Summary::Mark { before, text } => (*before, "mark", text.as_str(), ""),
                Summary::Error(raised) => (raised.before, "error", raised.class.as_str(), raised.message.as_str()),
                Summary::Spike(spike) => (spike.before, "spike", "spike", ""),
                Summary::Harm(harm) => {
                    let name = match harm.kind {
                        HarmKind::Loss => "non-finite loss",
                        HarmKind::State => "non-finite model",
                        HarmKind::Carried => "non-finite value carried on",
                        HarmKind::Saved => "non-finite value saved",
                        HarmKind::Decided => "non-finite value in a choice",
                        HarmKind::Sent | HarmKind::Result => "non-finite result",
                        HarmKind::Suspected => continue,
                    };
                    (harm.op, "harm", name, "")
                }
                _ => continue,
            };
            let instant = json!({"name": name, "cat": category, "s": "p", "args": {"message": text}});
            self.write("i", STEPS_TRACK, self.clock.at(event), instant)?;
        }
        Ok(())
    }

    fn ops_of_pass(&mut self, events: Range<EventId>, first_shown: EventId) -> io::Result<()> {
        let (rank, end) = (self.clock.rank, self.clock.at(events.end));
        let (mut slices, mut open, mut arrows) = (Vec::<Slice>::new(), Vec::<usize>::new(), Vec::new());
        let mut differentiated = FxHashSet::default();
        let mut nodes = Node::all_in(rank, events).filter(|node| !node.def().is_observation()).peekable();
        while let Some(node) = nodes.next() {
            let time = self.clock.at(node.id)..nodes.peek().map_or(end, |next| self.clock.at(next.id));
            let scopes = scopes(&node);
            open.truncate(open.iter().zip(&scopes).take_while(|&(&at, name)| slices[at].name == *name).count());
            for (depth, name) in scopes.into_iter().enumerate().skip(open.len()) {
                open.push(slices.len());
                let category = if depth == 0 { "phase" } else { "module" };
                slices.push(Slice { time: time.clone(), category, name, details: json!({}) });
            }
            open.iter().for_each(|&at| slices[at].time.end = time.end);
            let forward = node.forward.filter(|&op| (first_shown..node.id).contains(&op) && differentiated.insert(op));
            arrows.extend(forward.map(|forward| (node.id, self.clock.at(forward), time.start)));
            let (name, details) = (node.def().name.clone(), op_details(&node));
            slices.push(Slice { time, category: "op", name, details });
        }
        slices.into_iter().try_for_each(|slice| self.slice(OPS_TRACK, slice))?;
        for (op, from, to) in arrows {
            let id = format!("{:#x}", (u64::from(rank.number) << 44) ^ op.0);
            let arrow = json!({"name": "derivative", "cat": "derivative", "id": id, "bp": "e"});
            self.write("s", OPS_TRACK, from, arrow.clone())?;
            self.write("f", OPS_TRACK, to, arrow)?;
        }
        Ok(())
    }

    fn memory(&mut self, events: Range<EventId>) -> io::Result<()> {
        let rank = self.clock.rank;
        let mut inventory = Inventory::at(rank, events.start);
        let levels =
            |inventory: &Inventory, device| [Some(inventory.live_bytes(device)), inventory.reserved_bytes(device)];
        let mut points: Vec<_> =
            inventory.devices().map(|device| (events.start, device, levels(&inventory, device))).collect();
        inventory.advance(events.end, |inventory, event, change| {
            let device = match change {
                Change::Allocated(allocation) | Change::Freed(allocation) => allocation.device,
                Change::Allocator(step) => step.device,
                Change::Op(_) => return,
            };
            points.push((event, device, levels(inventory, device)));
        });
        let mut shown = BTreeMap::new();
        for (event, device, levels) in points {
            let name = format!("memory on {}", device_name(rank, device));
            for (unit, level) in ["bytes in tensors", "bytes reserved"].into_iter().zip(levels) {
                if shown.insert((device, unit), level) != Some(level) {
                    self.counter(&name, unit, self.clock.at(event), level.map(|bytes| bytes as f64))?;
                }
            }
        }
        Ok(())
    }
}

pub fn perfetto(excerpt: &Excerpt, out: &mut dyn Write) -> io::Result<()> {
    // Every later event can then begin with its comma.
    write!(
        out,
        r#"{{"traceEvents": [{{"ph": "M", "name": "process_sort_index", "pid": 1, "args": {{"sort_index": 0}}}}"#
    )?;
    for &rank in &excerpt.ranks {
        let (mut timeline, events) = (Timeline { clock: Clock::new(rank), out }, excerpt.events(rank));
        timeline.names()?;
        timeline.steps()?;
        timeline.moments()?;
        for numbered in rank.steps.passes().iter().filter(|numbered| excerpt.steps.contains(&numbered.step)) {
            timeline.ops_of_pass(numbered.pass.first_event..numbered.pass.end_event, events.start)?;
        }
        timeline.memory(events)?;
    }
    writeln!(out, "\n], \"metadata\": {{\"gradtape\": \"{STAMP}\"}}}}")
}
