use super::inspect::measure_at_once;
use super::*;
use crate::format::{Access, Phase};
use crate::record::testing::{Memory, bytes_of, call};
use crate::record::{Operand, Produced, ViewOf};
use crate::semantics::Kind;
use gradtape_kernels::{Later, Layout, Measurement, Stats};
use std::ops::Range;

/// It answers only when it is waited for, with what its memory held when it was asked.
#[derive(Default)]
struct Device {
    memory: Memory,
    answers: Vec<(Later<Measurement>, Option<Measurement>)>,
}

impl Host for Device {
    fn bytes(&mut self, _: Handle) -> Option<&[u8]> {
        None
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        self.memory.measure(storage, layout)
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        self.memory.copy(storage, range, into)
    }

    fn queues(&mut self, _: Handle) -> bool {
        true
    }

    fn measure_later(&mut self, view: ViewOf, inputs: &[ViewOf], suspect: [bool; 3]) -> Option<Later<Measurement>> {
        self.answers.push((Later::pending(), measure_at_once(view, inputs, suspect, &mut self.memory)));
        self.answers.last().map(|(later, _)| later.clone())
    }

    fn wait(&mut self) -> bool {
        self.answers.drain(..).for_each(|(later, answer)| later.settle(answer));
        true
    }
}

struct Run {
    measure: Measure,
    device: Device,
}

impl Run {
    fn new() -> Run {
        Run { measure: Measure::new(1 << 20, None), device: Device::default() }
    }

    fn tensor(&mut self, values: &[f32]) -> Operand {
        let (tensor, bytes) = (self.device.memory.add(values), 4 * values.len() as u64);
        self.measure.push_note(Note::Allocated { storage: tensor.storage, bytes, device: Some(NameId(0)) });
        tensor
    }

    fn op(&mut self, inputs: &[(&Operand, Access)], output: &Operand, result: &[f32]) {
        let mut call = call("mul", Phase::Forward, inputs);
        let produced = if call.writes().next().is_some() { Produced::Written } else { Produced::Result };
        let mut running = call.start();
        self.measure.push_op(call, &mut running, false, &mut self.device);
        self.measure.op_runs();
        self.device.memory.write(output, result);
        running.add_output(output.clone(), produced, None);
        self.measure.push(Event::OpEnds(running), &mut self.device);
    }

    /// Waits, and looks at memory as it was when the next op ended.
    fn at_next_op<T>(&mut self, look: impl FnOnce(&mut Moment) -> T) -> T {
        self.measure.wait(&mut self.device);
        let mut events = std::iter::from_fn(|| self.measure.pop());
        let (_, snapshot) = events.find(|(event, _)| matches!(event, Event::OpEnds(_))).unwrap();
        look(&mut self.measure.moment(snapshot.as_deref(), &mut self.device))
    }
}

fn view(tensor: &Operand) -> ViewOf<'_> {
    (tensor.storage, &tensor.layout)
}

#[test]
fn nothing_overtakes_an_op_whose_statistics_have_not_come() {
    let mut run = Run::new();
    let x = run.tensor(&[1.0]);
    run.op(&[(&x, Access::Update)], &x, &[2.0]);
    assert!(run.measure.push_note(Note::Freed(x.storage)).is_none());
    assert!(run.measure.pop().is_none());
    assert_ne!(run.measure.free_handle(), x.storage);

    run.device.wait();
    let events = Vec::from_iter(std::iter::from_fn(|| run.measure.pop()).map(|(event, _)| event));
    assert!(matches!(events[..], [Event::OpBegins(_), Event::OpEnds(_), Event::Note(Note::Freed(_))]));
    assert_eq!(run.measure.free_handle(), x.storage);
}

#[test]
fn bad_elements_are_found_though_their_tensors_have_been_overwritten() {
    let mut run = Run::new();
    let [x, y] = [[1.0, 0.0, 4.0]; 2].map(|values| run.tensor(&values));
    run.op(&[(&x, Access::Read)], &y, &[0.0, f32::NEG_INFINITY, 1.4]);
    for tensor in [&x, &y] {
        run.op(&[(tensor, Access::Overwrite)], tensor, &[7.0; 3]);
    }
    run.at_next_op(|memory| {
        assert_eq!(memory.measure(y.storage, &y.layout).unwrap().neg_inf, 1);
        assert_eq!(memory.positions(view(&y), Kind::NegInf, 1, false), [1]);
        assert_eq!(memory.sample(view(&x), view(&y), Kind::NegInf, 1), Some(0.0));
    });
}

#[test]
fn an_input_that_was_written_unseen_is_counted_again() {
    let mut run = Run::new();
    let [x, y] = [[1.0; 2]; 2].map(|values| run.tensor(&values));
    run.op(&[], &x, &[1.0; 2]);
    run.device.memory.write(&x, &[1.0, f32::NAN]);
    run.op(&[(&x, Access::Read)], &y, &[2.0, f32::NAN]);
    run.op(&[(&x, Access::Overwrite)], &x, &[0.0; 2]);
    let nans = [(); 2].map(|()| run.at_next_op(|memory| memory.measure(x.storage, &x.layout).unwrap().nan));
    assert_eq!(nans, [0, 1]);
}

#[test]
fn a_parameter_can_be_read_as_it_was_before_a_later_update() {
    let mut run = Run::new();
    let [weight, y] = [[3.0]; 2].map(|values| run.tensor(&values));
    run.measure.push_note(Note::Labelled { view: weight.clone(), role: Role::Parameter, label: NameId(0) });
    run.op(&[], &y, &[1.0]);
    run.op(&[(&weight, Access::Update)], &weight, &[4.0]);
    let mut copy = Vec::new();
    assert!(run.at_next_op(|memory| memory.copy(weight.storage, 0..4, &mut copy)));
    assert_eq!(copy, bytes_of(&[3.0]));
}
