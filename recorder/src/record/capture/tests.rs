use super::*;
use crate::format::{KeyframeRecord, Phase};
use crate::read::Trace;
use crate::record::Operand;
use crate::record::testing::{MOST_STORAGES, Program, bytes_of, call};
use crate::write::{Launch, RankFolder, Writer};

struct Run {
    program: Program,
    capture: Capture,
    journal: Journal,
    folder: tempfile::TempDir,
}

impl Run {
    /// A model of up to `undo` bytes is copied before each update.
    fn new(undo: u64) -> Run {
        let options = Options { budgets: Budgets { undo, ..Budgets::default() }, ..Options::default() };
        let folder = tempfile::tempdir().unwrap();
        let writer = Writer::create(&RankFolder::claim(folder.path(), &Launch::default()).unwrap()).unwrap();
        let journal = Journal::new(writer, &options);
        let mut capture = Capture::new(&options, journal.space());
        (0..MOST_STORAGES).for_each(|storage| capture.add(Handle(storage)));
        Run { program: Program::default(), capture, journal, folder }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut Capture, &mut Context) -> T) -> T {
        let memory = Moment::now(&mut self.program.memory);
        work(&mut self.capture, &mut Context::new(&self.program.storages, memory, &mut self.journal))
    }

    /// An op whose result is not finite counts as news, and was known beforehand to be at risk.
    fn op(&mut self, inputs: &[(&Operand, Access)], result: &[f32]) -> Operand {
        let (mut call, is_news) = (call("mul", Phase::Forward, inputs), !result[0].is_finite());
        self.with(|capture, cx| capture.op_begins(&mut call, |_| is_news, cx));
        self.program.run(call, result, |call, _, storages, memory| {
            let (id, cx) = (self.journal.next_event(), &mut Context::new(storages, memory.again(), &mut self.journal));
            self.capture.op_ends(call, id, is_news, cx);
            cx.journal.emit_op(&mut crate::format::Op::default());
        })
    }

    /// Keeps the window, and gives the values that the trace then has.
    fn kept(mut self) -> Vec<Vec<u8>> {
        self.with(|capture, cx| capture.keep(Reason::Harm, None, cx));
        self.capture.cut(&mut self.journal);
        self.journal.close(None).unwrap();
        let rank = Trace::open(self.folder.path()).unwrap().ranks(0).pop().unwrap();
        let records = rank.keyframes.iter().flat_map(|keyframe| rank.keyframe_records(keyframe));
        let values = records.filter_map(|it| if let KeyframeRecord::Value(it) = it { Some(it.blocks) } else { None });
        values.map(|blocks| blocks.iter().flat_map(|&block| rank.block(block).unwrap()).collect()).collect()
    }
}

/// A forward pass and an update.
fn step(run: &mut Run) -> Operand {
    let (weight, batch) = (run.program.tensor(&[2.0], Some(Role::Parameter)), run.program.tensor(&[5.0], None));
    let gradient = run.op(&[(&weight, Access::Read), (&batch, Access::Read)], &[10.0]);
    run.op(&[(&weight, Access::Update), (&gradient, Access::Read)], &[20.0]);
    weight
}

#[test]
fn a_keyframe_has_what_its_ops_read_and_did_not_make_as_it_was_before_the_update() {
    let mut run = Run::new(4);
    step(&mut run);
    assert_eq!(run.kept(), [bytes_of(&[2.0]), bytes_of(&[5.0])]);
}

#[test]
fn the_update_of_a_large_model_breaks_the_window() {
    let mut run = Run::new(3);
    step(&mut run);
    assert_eq!(run.kept(), [[0; 0]; 0]);
}

#[test]
fn an_op_that_ruins_its_operand_in_a_broken_window_begins_a_new_one() {
    let mut run = Run::new(3);
    let weight = step(&mut run);
    run.op(&[(&weight, Access::Update)], &[f32::INFINITY]);
    assert_eq!(run.kept(), [bytes_of(&[20.0])]);
}

#[test]
fn a_new_step_needs_nothing_of_the_last() {
    let mut run = Run::new(4);
    let weight = step(&mut run);
    run.with(|capture, cx| capture.boundary(&Boundary::StepBegins, cx));
    run.op(&[(&weight, Access::Read)], &[1.0]);
    assert_eq!(run.kept(), [bytes_of(&[20.0])]);
}
