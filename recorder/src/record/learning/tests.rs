use super::parameters::Table;
use crate::format::{Access, Parameter, Phase, Role};
use crate::record::testing::{MOST_STORAGES, Program, call};
use crate::record::{Handle, Operand};

/// One parameter in an optimizer, whose gradient keeps its storage.
struct Training {
    program: Program,
    table: Table,
    weight: Operand,
    gradient: Operand,
}

impl Training {
    fn write(&mut self, row: &str, phase: Phase, target: Operand, value: f32) {
        let Training { program, table, .. } = self;
        let call = call(row, phase, &[(&target, Access::Update)]);
        program.run(call, &[value], |call, _, storages, _| table.op_ends(call, None, storages));
    }

    /// `b` is backward, `z` zeroes the gradient, `c` clips it, `s` steps, and `i` steps in vain.
    fn counts(pattern: &str) -> Parameter {
        let (mut program, mut table) = (Program::default(), Table::default());
        (0..MOST_STORAGES).for_each(|storage| table.add(Handle(storage)));
        let [weight, gradient] = [Role::Parameter, Role::Gradient].map(|role| program.tensor(&[0.0], Some(role)));
        table.hold(&weight, 0, None, &program.storages);
        let mut it = Training { program, table, weight, gradient };
        for (count, letter) in (1..).zip(pattern.repeat(4).chars()) {
            match letter {
                'b' => {
                    it.table.backward_begins();
                    it.write("add", Phase::Backward, it.gradient.clone(), 2.0);
                    let stats = it.program.stats(&it.gradient);
                    it.table.gradient(&it.weight, &it.gradient, &stats, &it.program.storages);
                }
                'z' => it.write("zero", Phase::Forward, it.gradient.clone(), 0.0),
                'c' => it.write("mul", Phase::Forward, it.gradient.clone(), 1.0),
                _ => {
                    it.write(
                        "add",
                        Phase::Optimizer,
                        it.weight.clone(),
                        if letter == 's' { count as f32 } else { 0.0 },
                    );
                    it.table.holder_stepped(0);
                    it.table.updated(count, true);
                }
            }
        }
        it.table.counts().remove(0)
    }
}

#[test]
fn each_order_of_a_loop_leaves_its_own_counts() {
    let counts = |pattern| {
        let Parameter { applied, stale, emptied, idle_streak, .. } = Training::counts(pattern);
        [applied, stale, emptied, idle_streak]
    };
    for healthy in ["zbs", "bsz", "zbbcs", "zbsb", "bsc"] {
        assert_eq!(counts(healthy), [4, 0, 0, 0], "{healthy}");
    }
    assert_eq!([counts("bs"), counts("bcs")], [[4, 3, 0, 0]; 2]);
    assert_eq!([counts("bzs"), counts("zbi")], [[0, 0, 4, 0], [4, 0, 0, 4]]);
}
