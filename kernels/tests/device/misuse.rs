//! Calls that break the contract are refused, and write nothing.

use gradtape_kernels::{
    Address, Builder, Class, Combine, DType, Device, DeviceError, Fold, Layout, Operand, Program, Segment,
};

use crate::arena::{Arena, for_each_seed};
use crate::samples::Dice;
use crate::{Subject, subject};

#[track_caller]
fn assert_invalid(arena: &Arena, call: impl Fn(&mut Subject) -> Result<(), DeviceError>) {
    let error = arena.refusal(call);
    assert!(matches!(error, DeviceError::Invalid(_)), "{error:?}");
}

fn program(write: impl Fn(&Builder) -> gradtape_kernels::Expr) -> Program {
    let builder = Builder::default();
    builder.finish(&[write(&builder)])
}

fn changed(operand: &Operand, change: impl Fn(&mut Operand)) -> Operand {
    let mut operand = operand.clone();
    change(&mut operand);
    operand
}

type Call<'a> = &'a dyn Fn(&mut Subject, &[Operand]) -> Result<(), DeviceError>;

/// Visits each primitive with operands that it accepts, the output last.
fn for_each_primitive(mut visit: impl FnMut(&Arena, &[Operand], Call)) {
    let mut arena = Arena::default();
    let [a, b, c, d] = [(); 4].map(|()| arena.contiguous(DType::F32, &[2, 3, 3]));
    let index = arena.add_with(Layout::contiguous(DType::I64, &[2, 3, 3]), || 0);
    let totals = arena.contiguous(DType::F32, &[2, 3]);
    let copy = program(|builder| builder.input(0, Class::F32));
    let calls: [(&[&Operand], Call); 7] = [
        (&[&a, &b], &|device, x| device.map(&copy, &x[..1], &x[1..])),
        (&[&a, &totals], &|device, x| device.reduce(&copy, &[2, 3, 3], &x[..1], &[(Fold::Sum, x[1].clone())])),
        (&[&a, &b], &|device, x| device.scan(Fold::Sum, &x[0], &x[1])),
        (&[&a, &b, &c, &d], &|device, x| device.matmul(&x[0], &x[1], Some(&x[2]), &x[3])),
        (&[&a, &index, &b], &|device, x| device.gather(&x[0], &x[1], &x[2])),
        (&[&a, &index, &b], &|device, x| device.scatter(Combine::Add, &x[0], &x[1], &x[2])),
        (&[&a, &index], &|device, x| device.sort(false, &x[0], &x[1])),
    ];
    for (operands, call) in calls {
        let operands: Vec<Operand> = operands.iter().copied().cloned().collect();
        assert_eq!(arena.run(&mut subject(), |device| call(device, &operands)).0, Ok(()));
        visit(&arena, &operands, call);
    }
}

#[test]
fn a_bad_operand_in_any_place() {
    let faults: [fn(&mut Operand); 11] = [
        |x| x.address.segment = Segment(u64::MAX),
        |x| x.address.offset += 4,
        |x| x.address.offset = u64::MAX - 63,
        |x| x.layout.offset = 1 << 20,
        |x| x.layout.offset = u64::MAX,
        |x| x.layout.strides[0] = 1 << 62,
        |x| x.layout.strides.push(1),
        |x| x.layout.shape[0] = 1,
        |x| x.layout.shape[0] = 0,
        |x| x.layout.dtype = DType::U32,
        |x| x.layout = Layout::contiguous(x.layout.dtype, &[1; 65]),
    ];
    for_each_primitive(|arena, operands, call| {
        for (number, fault) in (0..operands.len()).flat_map(|number| faults.map(|fault| (number, fault))) {
            let mut operands = operands.to_vec();
            fault(&mut operands[number]);
            assert_invalid(arena, |device| call(device, &operands));
        }
    });
}

#[test]
fn an_output_that_overlaps_itself_or_an_input() {
    for_each_primitive(|arena, operands, call| {
        let (output, inputs) = operands.split_last().unwrap();
        let on_itself = [0, 1].map(|stride| changed(output, |x| x.layout.strides[0] = stride));
        let on_inputs =
            inputs.iter().map(|input| changed(output, |x| (x.address, x.layout.offset) = (input.address, 1)));
        for output in on_inputs.chain(on_itself) {
            assert_invalid(arena, |device| call(device, &[inputs, std::slice::from_ref(&output)].concat()));
        }
    });
}

#[test]
fn programs_that_do_not_fit() {
    let (mut arena, other) = (Arena::default(), Builder::default());
    let [inputs, outputs] = [(); 2].map(|()| [arena.contiguous(DType::F32, &[4])]);
    let totals = [(Fold::Sum, arena.contiguous(DType::F32, &[]))];
    let stale = other.input(0, Class::F32);
    other.finish(&[]);
    let programs = [
        Program::default(),
        other.finish(&[stale]),
        other.finish(&[-stale]),
        program(|builder| builder.input(1, Class::F32)),
        program(|builder| builder.input(0, Class::F64)),
        program(|builder| builder.coordinate(1)),
        program(|builder| builder.coordinate(255)),
        program(|builder| builder.random(0, 0, Class::Bool)),
        program(|builder| !builder.input(0, Class::F32)),
        program(|builder| builder.input(0, Class::F32) & 1.0),
        program(|builder| (0..70_000).fold(builder.input(0, Class::F32), |x, _| -x)),
    ];
    for program in &programs {
        assert_invalid(&arena, |device| device.map(program, &inputs, &outputs));
        assert_invalid(&arena, |device| device.reduce(program, &[4], &inputs, &totals));
    }
}

#[test]
fn requests_that_have_no_answer() {
    let (mut arena, builder) = (Arena::default(), Builder::default());
    let [a, b, c] = [(); 3].map(|()| arena.contiguous(DType::F32, &[1, 2, 2]));
    let (scalar, one) = (arena.contiguous(DType::I64, &[]), program(|builder| builder.int(1, Class::I64)));
    let twice = builder.finish(&[builder.int(1, Class::I64); 2]);
    let typed = |operand, dtype| changed(operand, |x| x.layout.dtype = dtype);
    assert_invalid(&arena, |device| device.reduce(&one, &[0], &[], &[(Fold::ArgMax, scalar.clone())]));
    assert_invalid(&arena, |device| device.reduce(&one, &[1 << 40, 1 << 40], &[], &[(Fold::Sum, scalar.clone())]));
    assert_invalid(&arena, |device| device.reduce(&one, &[1], &[], &[(Fold::Sum, a.clone())]));
    assert_invalid(&arena, |device| device.map(&twice, &[], &[a.clone(), a.clone()]));
    assert_invalid(&arena, |device| device.scan(Fold::ArgMin, &a, &b));
    assert_invalid(&arena, |device| device.matmul(&scalar, &b, None, &c));
    assert_invalid(&arena, |device| device.matmul(&a, &b, None, &typed(&c, DType::F16)));
    let [a, b, c] = [&a, &b, &c].map(|operand| typed(operand, DType::I32));
    assert_invalid(&arena, |device| device.matmul(&a, &b, None, &c));
}

#[test]
fn memory_outside_a_segment() {
    let mut device = subject();
    let segment = device.allocate(100).unwrap();
    let at = |offset| Address { segment, offset };
    assert_eq!(device.write(at(98), &[1, 2]), Ok(()));
    assert_eq!(device.peek(at(98), 2), device.memory_bytes().is_none().then_some(&[1, 2][..]));
    assert!(matches!(device.write(at(99), &[1, 2]), Err(DeviceError::Invalid(_))));
    assert!(matches!(device.read(at(u64::MAX), 2, &mut Vec::new()), Err(DeviceError::Invalid(_))));
    let too_long = Operand { address: at(0), layout: Layout::contiguous(DType::F32, &[26]) };
    assert!(matches!(device.measure(&too_long), Err(DeviceError::Invalid(_))));
    device.release(segment);
    device.release(segment);
    assert_eq!(device.peek(at(0), 1), None);
    for bytes in [1 << 62, i64::MAX as u64, u64::MAX] {
        assert_eq!(device.allocate(bytes), Err(DeviceError::OutOfMemory(bytes)));
    }
}

fn scramble(dice: &mut Dice, operands: &mut [Operand]) {
    let (dim, extreme) = (dice.below(3) as usize, dice.pick(&[0, 1, 2, 1 << 31, 1 << 62, u64::MAX]));
    let (fault, everywhere, dtype) = (dice.below(4), dice.one_in(2), dice.pick(&DType::ALL));
    for Operand { layout, .. } in operands {
        match fault {
            _ if !everywhere && dice.one_in(2) || dim >= layout.shape.len() => {}
            0 => layout.shape[dim] = extreme,
            1 => layout.strides[dim] = extreme,
            2 => (layout.shape[dim], layout.offset) = (0, extreme),
            _ => layout.dtype = dtype,
        }
    }
}

#[test]
fn scrambled_layouts_are_either_used_or_refused() {
    for_each_seed(150, |dice, devices| {
        for_each_primitive(|arena, operands, call| {
            let mut operands = operands.to_vec();
            (0..=dice.below(3)).for_each(|_| scramble(dice, &mut operands));
            // A huge broadcast is a fair request, and would take for ever.
            if operands.iter().all(|x| x.layout.numel() < 1000 || !x.layout.strides.contains(&0))
                && let (Err(error), _) = arena.run(&mut devices[0], |device| call(device, &operands))
            {
                assert_eq!(arena.refusal(|device| call(device, &operands)), error);
            }
        });
    });
}
