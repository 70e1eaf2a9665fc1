use super::*;
use crate::format::Pass;
use crate::record::testing::{MOST_STORAGES, Program, call};

struct Run {
    program: Program,
    steps: Steps,
    weight: Operand,
}

impl Run {
    fn new() -> Run {
        let (mut program, mut steps) = (Program::default(), Steps::default());
        (0..MOST_STORAGES).for_each(|storage| steps.add(Handle(storage)));
        Run { weight: program.tensor(&[1.0, 1.0], Some(Role::Parameter)), program, steps }
    }

    fn op(&mut self, call: Box<Call>, result: &[f32]) -> Operand {
        self.program.run(call, result, |call, id, storages, memory| self.steps.op_ends(call, id, storages, memory))
    }

    fn forward(&mut self, batch_is_bad: bool) -> Operand {
        let call = call("mul", Phase::Forward, &[(&self.weight, Access::Read)]);
        self.steps.graph_grows(&call, &self.program.storages, batch_is_bad, self.program.now());
        self.op(call, &[0.5])
    }

    /// Gives the gradient.
    fn backward(&mut self, loss: &Operand, retained_graph: bool) -> Operand {
        assert!(self.steps.backward_begins(NameId(0)));
        self.steps.losses(&[self.program.stats(loss)]);
        let gradient = self.op(call("mul", Phase::Backward, &[]), &[3.0, 4.0]);
        self.steps.gradient((EventId(0), 0), false, &gradient, self.program.stats(&gradient));
        self.steps.backward_ends(retained_graph, false, self.program.now());
        gradient
    }

    fn pass(&mut self) -> Operand {
        let loss = self.forward(false);
        self.backward(&loss, false)
    }

    fn passes(mut self) -> Vec<Pass> {
        self.steps.run_ends(true, self.program.now());
        let boundaries = std::iter::from_fn(|| self.steps.next_boundary());
        boundaries.filter_map(|it| if let Boundary::PassEnded(pass) = it { Some(pass.record) } else { None }).collect()
    }
}

fn updates(passes: &[Pass]) -> Vec<Option<(Option<u32>, u64)>> {
    passes.iter().map(|pass| pass.update.map(|update| (update.optimizer, update.count))).collect()
}

#[test]
fn micro_batches_are_passes_of_which_the_last_has_the_update() {
    let mut run = Run::new();
    run.pass();
    run.pass();
    run.steps.optimizer_stepped(7, run.program.now());
    let passes = run.passes();
    assert_eq!(updates(&passes), [None, Some((Some(7), 1))]);
    assert_eq!((passes[0].end_event, passes[0].ops_so_far), (passes[1].first_event, 2));
    assert_eq!(passes[1].loss, Some(0.5));
    assert!((passes[1].gradient_norm.unwrap() - 5.0).abs() < 1e-6);
}

#[test]
fn an_update_by_hand_belongs_to_the_pass_whose_gradients_it_uses() {
    let mut run = Run::new();
    for _ in 0..2 {
        let gradient = run.pass();
        run.op(call("sub", Phase::Forward, &[(&run.weight, Access::Update), (&gradient, Access::Read)]), &[0.0; 2]);
    }
    let passes = run.passes();
    assert_eq!((updates(&passes), passes[0].ops_so_far), (vec![Some((None, 1)), Some((None, 2))], 3));
}

#[test]
fn a_retained_graph_keeps_its_pass_open() {
    let mut run = Run::new();
    let loss = run.forward(false);
    run.backward(&loss, true);
    run.pass();
    assert_eq!(run.passes().len(), 1);
}

#[test]
fn an_optimizer_that_steps_inside_backward_counts_at_its_end() {
    let mut run = Run::new();
    run.forward(false);
    assert_eq!([(); 2].map(|()| run.steps.backward_begins(NameId(0))), [true, false]);
    for _ in 0..2 {
        run.steps.optimizer_stepped(0, run.program.now());
        run.steps.backward_ends(false, false, run.program.now());
    }
    assert_eq!(updates(&run.passes()), [Some((Some(0), 1))]);
}

#[test]
fn a_layer_that_comes_again_begins_a_pass_only_after_a_bad_batch() {
    let passes = [false, true].map(|batch_is_bad| {
        let mut run = Run::new();
        run.forward(false);
        run.forward(batch_is_bad);
        run.passes().len()
    });
    assert_eq!(passes, [1, 2]);
}
