//! All that the commands and the viewer ask of a trace. Any answer or error will do.

use gradtape_debugger::diagnose::{Question, early_finding, replay_request};
use gradtape_debugger::diff::{Tolerance, diff};
use gradtape_debugger::export::{self, Excerpt, Selection};
use gradtape_debugger::graph::{Filter, Scene, Sheet, View, ops_in_step};
use gradtape_debugger::inspect::Detail;
use gradtape_debugger::memory::{Chart, StepMemory};
use gradtape_debugger::replay::{self, EngineBackend};
use gradtape_debugger::{Node, Run, attempts, info::info, report, timeline};
use gradtape_recorder::format::EventId;
use std::io::sink;
use std::path::Path;

fn view(run: &Run, op: EventId) {
    for rank in &run.ranks {
        let events = Sheet::window(rank, op);
        let sheet = Sheet::load(rank, events.clone());
        let open = sheet.row_near(op).into_iter().flat_map(|row| sheet.groups_around(row)).map(|it| it.key).collect();
        Scene::new(&sheet, &View { open, ..View::default() });
        let _ = [true, false].map(|forwards| sheet.next_bad(rank, op, forwards, &|| true));
        Detail::of(run, &sheet, op, &|| true);
        let listed = ops_in_step(rank, timeline::latest_trained_step(rank), &Filter::default()).unwrap_or_default();
        listed.into_iter().filter_map(|op| Node::get(rank, op)).for_each(|node| _ = node.to_json());
        timeline::buckets(rank, 0..timeline::pass_count(rank), 8);
        let chart = Chart::of_run(rank, 8, |_| true);
        let step = StepMemory::of(rank, events, Some(&chart));
        step.after(rank, op, chart.fullest().flatten());
    }
}

/// Whether the trace still had a diagnosis.
pub fn read(path: &Path) -> bool {
    let Ok(run) = attempts::open(path, None) else { return false };
    serde_json::to_writer(sink(), &info(&run)).unwrap();
    let question = Question { memory_limit: Some(1 << 20), ..Question::default() };
    let diagnosis = attempts::diagnose_among_others(&run, &question).ok();
    serde_json::to_writer(sink(), &diagnosis).unwrap();
    if let Ok(excerpt) = Excerpt::new(&run, None, None) {
        export::memory_viz(&excerpt, &mut sink()).and_then(|()| export::perfetto(&excerpt, &mut sink())).unwrap();
    }
    run.ranks.iter().try_for_each(|rank| export::tensorboard(rank, &mut sink())).unwrap();
    early_finding(&run);
    let _ = gradtape_page::page(&run, &Default::default());
    let other = Run::open(&crate::seeds()[0], None).unwrap();
    let _ = (diff(&run, &run, None, |_, _| {}), diff(&other, &run, Some(Tolerance::Auto), |_, _| {}));
    let failure = diagnosis.as_ref().and_then(|diagnosis| diagnosis.failure.as_ref());
    view(&run, failure.map_or(EventId(0), |failure| failure.place.event));
    diagnosis.is_some()
}

/// Whether the trace still replayed.
pub fn replay(path: &Path) -> bool {
    let Ok(run) = Run::open(path, None) else { return false };
    let (mut engine, options) = (EngineBackend::new(None).unwrap(), report::Options::default());
    let request = replay_request(&run, &options.question);
    let replayed = request.and_then(|request| replay::replay(&run, &request, &mut engine, |_, _| {})).is_ok();
    let folder = tempfile::tempdir().unwrap();
    let output = gradtape_debugger::Output::new(&folder.path().join("bug.tape"), false).unwrap();
    let _ = export::python(&run, &options, &mut [&mut engine], &output);
    let _ = export::safetensors(&run, (&options.question, None), Selection::Failure, &mut [&mut engine]);
    let _ = report::report(&run, &options, &mut [&mut engine], &output);
    replayed
}
