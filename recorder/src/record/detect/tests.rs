use super::*;
use crate::format::{Access, Arg, NameId, Pass, Role, Skip, Update};
use crate::record::steps::{Check, EndedPass};
use crate::record::testing::{MOST_STORAGES, Program, call};

struct Run {
    program: Program,
    detect: Detect,
    weight: Operand,
}

impl Run {
    fn new() -> Run {
        let (mut program, mut detect) = (Program::default(), Detect::default());
        (0..MOST_STORAGES).for_each(|storage| detect.add(Handle(storage)));
        Run { weight: program.tensor(&[1.0, 0.0], Some(Role::Parameter)), program, detect }
    }

    fn op(&mut self, call: Box<Call>, result: &[f32]) -> Operand {
        self.program.run(call, result, |call, id, storages, memory| {
            self.detect.op_ends(call, id, PassState::default(), storages, memory);
        })
    }

    /// Returns the op that makes it.
    fn bad_loss(&mut self) -> Option<EventId> {
        let loss = self.op(call("log", Phase::Forward, &[(&self.weight, Access::Read)]), &[f32::NAN]);
        let (stats, storages) = (self.program.stats(&loss), &self.program.storages);
        self.detect.loss(loss.clone(), &stats, &SiteFacts::default(), storages);
        storages[loss.storage].writer
    }

    fn boundary(&mut self, boundary: Boundary) {
        self.detect.boundary(&boundary, self.program.now());
    }

    fn harms(&mut self) -> Vec<(HarmKind, Option<EventId>)> {
        let harm = |flag| if let Flag::Found(Summary::Harm(it)) = flag { Some((it.kind, it.origin)) } else { None };
        self.detect.take_flags().into_iter().filter_map(harm).collect()
    }
}

#[test]
fn a_bad_loss_is_harm_once_its_update_is_applied_and_not_if_that_is_skipped() {
    let mut run = Run::new();
    run.bad_loss();
    assert!(run.detect.doubts_batch());
    run.boundary(Boundary::GradientsDropped);
    run.boundary(Boundary::UpdateApplied);
    assert_eq!(run.harms(), []);

    let origin = run.bad_loss();
    assert_eq!(run.harms(), []);
    run.boundary(Boundary::UpdateApplied);
    assert_eq!(run.harms(), [(HarmKind::Loss, origin)]);
    assert!(run.detect.take_harm());
}

#[test]
fn a_mask_raises_no_flag() {
    let mut run = Run::new();
    let mut fill = call("full", Phase::Forward, &[]);
    fill.op.args.push(Arg::Float(f64::NEG_INFINITY));
    let mask = run.op(fill, &[f32::NEG_INFINITY; 2]);
    let inputs = [(&run.weight, Access::Read), (&mask, Access::Read)];
    let masked = run.op(call("add", Phase::Forward, &inputs), &[f32::NEG_INFINITY; 2]);
    assert_eq!((run.detect.take_flags(), run.detect.is_followed(masked.storage)), (vec![], false));
}

#[test]
fn a_gradient_is_harm_only_in_a_parameter_and_only_once() {
    let mut run = Run::new();
    let gradient = run.op(call("div", Phase::Backward, &[(&run.weight, Access::Read)]), &[1.0, f32::INFINITY]);
    let origin = run.program.storages[gradient.storage].writer;
    assert!(run.detect.take_flags().contains(&Flag::Keep(Reason::FirstNonFinite)));
    for (result, harms) in [([0.0, f32::INFINITY], vec![(HarmKind::State, origin)]), ([0.0, f32::NAN], vec![])] {
        run.op(call("add", Phase::Optimizer, &[(&run.weight, Access::Update), (&gradient, Access::Read)]), &result);
        assert_eq!(run.harms(), harms);
    }
}

#[test]
fn a_scalers_skips_are_counted_until_an_update_is_applied() {
    let mut run = Run::new();
    let value = run.program.storages.tensor(run.weight.clone());
    let mut flags_of_pass = |is_bad: bool| {
        let checks = vec![Check { first_parameter: EventId(0), bad: is_bad.then(|| (EventId(1), value.clone())) }];
        let record = Pass { backward: true, skipped: is_bad, ..Pass::default() };
        run.boundary(Boundary::PassEnded(Box::new(EndedPass {
            record,
            is_scaled: true,
            checks,
            ..Default::default()
        })));
        run.detect.take_flags()
    };
    let streak = Vec::from_iter((0..Skip::STALLED_AT_END).map(|_| flags_of_pass(true)));
    assert!(matches!(streak[4][..], [Flag::Found(Summary::Skip(Skip { streak: 5, .. })), Flag::Keep(Reason::Skips)]));
    assert!(matches!(flags_of_pass(false)[..], [Flag::Found(Summary::Recovered { check: Some(_), .. })]));
}

#[test]
fn an_update_is_flagged_while_it_is_new_and_when_a_gradient_is_out_of_the_ordinary() {
    let mut run = Run::new();
    let gradient = run.program.tensor(&[0.1, 0.2], None);
    run.program.storages.label(&gradient, Role::Gradient, NameId(0));
    let flagged = [0.3, 0.3, 0.3, 1e19, 0.3, 1e-30, 1e-30].map(|size| {
        run.op(call("copy", Phase::Backward, &[(&gradient, Access::Overwrite)]), &[size; 2]);
        let update = call("add", Phase::Optimizer, &[(&run.weight, Access::Update), (&gradient, Access::Read)]);
        let is_flagged = run.detect.update_may_go_wrong(&update, &run.program.storages);
        let record = Pass { update: Some(Update { optimizer: Some(0), count: 1 }), ..Pass::default() };
        run.boundary(Boundary::PassEnded(Box::new(EndedPass { record, ..Default::default() })));
        is_flagged
    });
    assert_eq!(flagged, [true, true, false, true, false, true, false]);
}
