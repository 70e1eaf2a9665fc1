//! A segment's image on the host, and the comparison of what devices make of it with what they should.

use gradtape_kernels::{Address, Class, DType, Device, DeviceError, Layout, Operand, Segment};

pub use crate::devices;
use crate::samples::{Contents, Dice};
use crate::value::Value;
use crate::{Subject, subject};

/// Runs a seeded case for each number below `cases`, times `GRADTAPE_TEST_ROUNDS`, which may be a fraction.
pub fn for_each_seed(cases: u64, case: impl Fn(&mut Dice, &mut [Subject])) {
    let rounds = std::env::var("GRADTAPE_TEST_ROUNDS").map_or(1.0, |rounds| rounds.parse().unwrap());
    let mut devices = devices();
    for seed in 0..(cases as f64 * rounds).ceil() as u64 {
        // The test runner shows this only after a failure.
        println!("seed {seed}");
        case(&mut Dice(seed), &mut devices);
    }
}

/// The first segment of a device, before a call and as it should be after it.
#[derive(Default)]
pub struct Arena {
    before: Vec<u8>,
    after: Vec<u8>,
    operands: Vec<Operand>,
}

/// Where each element's bytes begin, in row-major order.
fn places(operand: &Operand) -> Vec<usize> {
    let Layout { dtype, shape, strides, offset } = &operand.layout;
    let mut elements = vec![*offset];
    for (&size, &stride) in shape.iter().zip(strides) {
        elements = elements.iter().flat_map(|&first| (0..size).map(move |at| first + at * stride)).collect();
    }
    elements.iter().map(|&element| operand.address.offset as usize + element as usize * dtype.size_bytes()).collect()
}

fn load(bytes: &[u8], place: usize, dtype: DType) -> u128 {
    let mut element = [0; 16];
    element[..dtype.size_bytes()].copy_from_slice(&bytes[place..place + dtype.size_bytes()]);
    u128::from_le_bytes(element)
}

impl Arena {
    pub fn add(&mut self, dice: &mut Dice, layout: Layout, contents: Contents) -> Operand {
        let dtype = layout.dtype;
        self.add_with(layout, || dice.element(dtype, contents))
    }

    /// Fills the whole storage, gaps included.
    pub fn add_with(&mut self, layout: Layout, mut bits: impl FnMut() -> u64) -> Operand {
        let (start, size) = (self.before.len(), layout.dtype.size_bytes().min(8));
        for _ in 0..layout.span().end as usize / size {
            self.before.extend_from_slice(&bits().to_le_bytes()[..size]);
        }
        self.before.resize((self.before.len() + 1).next_multiple_of(64), 0xa5);
        self.after.extend_from_slice(&self.before[start..]);
        let operand = Operand { address: Address { segment: Segment(0), offset: start as u64 }, layout };
        self.operands.push(operand.clone());
        operand
    }

    pub fn input(&mut self, dice: &mut Dice, dtype: DType, shape: &[u64]) -> Operand {
        let (layout, contents) = (dice.input_layout(dtype, shape), dice.contents());
        self.add(dice, layout, contents)
    }

    pub fn output(&mut self, dice: &mut Dice, dtype: DType, shape: &[u64]) -> Operand {
        let layout = dice.output_layout(dtype, shape);
        self.add(dice, layout, Contents::AnyBits)
    }

    pub fn contiguous(&mut self, dtype: DType, shape: &[u64]) -> Operand {
        self.add(&mut Dice(self.before.len() as u64), Layout::contiguous(dtype, shape), Contents::Ordinary)
    }

    pub fn holding(&mut self, dtype: DType, values: &[Value]) -> Operand {
        let layout = Layout::contiguous(dtype, &[values.len() as u64]);
        let mut values = values.iter();
        self.add_with(layout, || values.next().unwrap().to_bits(dtype))
    }

    pub fn bits(&self, operand: &Operand) -> Vec<u128> {
        places(operand).into_iter().map(|place| load(&self.before, place, operand.layout.dtype)).collect()
    }

    pub fn values(&self, operand: &Operand) -> Vec<Value> {
        self.bits(operand).into_iter().map(|bits| Value::from_bits(operand.layout.dtype, bits as u64)).collect()
    }

    pub fn expect_bits(&mut self, operand: &Operand, bits: &[u128]) {
        let size = operand.layout.dtype.size_bytes();
        assert_eq!(bits.len() as u64, operand.layout.numel());
        for (place, bits) in places(operand).into_iter().zip(bits) {
            self.after[place..place + size].copy_from_slice(&bits.to_le_bytes()[..size]);
        }
    }

    pub fn expect(&mut self, operand: &Operand, values: &[Value]) {
        let bits: Vec<u128> = values.iter().map(|value| value.to_bits(operand.layout.dtype).into()).collect();
        self.expect_bits(operand, &bits);
    }

    /// Makes a call on a fresh copy of the image, and gives its outcome and what the image became.
    pub fn run<D: Device, T>(&self, device: &mut D, call: impl Fn(&mut D) -> T) -> (T, Arena) {
        let start = Address { segment: device.allocate(self.before.len() as u64).unwrap(), offset: 0 };
        device.write(start, &self.before).unwrap();
        let (outcome, mut found) = (call(device), Arena::default());
        device.read(start, self.before.len() as u64, &mut found.before).unwrap();
        device.release(start.segment);
        (outcome, found)
    }

    /// Every byte must be as expected, those of the inputs and the gaps too. Any NaN will do for a NaN.
    pub fn check(&self, devices: &mut [Subject], call: impl Fn(&mut Subject) -> Result<(), DeviceError>) {
        for device in devices {
            let (outcome, Arena { before: mut found, .. }) = self.run(device, &call);
            assert_eq!(outcome, Ok(()), "{:?}", self.operands);
            let mut from = 0;
            while let Some(place) = first_difference(&found, &self.after, from) {
                let number = self.operands.partition_point(|operand| operand.address.offset as usize <= place) - 1;
                let dtype = self.operands[number].layout.dtype;
                from = place - place % dtype.size_bytes();
                let [got, wanted] = [&found, &self.after].map(|bytes| load(bytes, from, dtype));
                let is_nan = |bits| Class::of(dtype).is_some() && Value::from_bits(dtype, bits as u64).is_nan();
                assert!(
                    is_nan(got) && is_nan(wanted),
                    "{:?} gives {got:#x}, not {wanted:#x}, at byte {from}, in operand {number} of {:?}",
                    device.facts(),
                    self.operands
                );
                found[from..from + dtype.size_bytes()].copy_from_slice(&self.after[from..from + dtype.size_bytes()]);
            }
        }
    }

    /// The error of a call that must fail and write nothing.
    #[track_caller]
    pub fn refusal(&self, call: impl Fn(&mut Subject) -> Result<(), DeviceError>) -> DeviceError {
        let (outcome, found) = self.run(&mut subject(), call);
        assert!(found.before == self.before, "a refused call wrote something");
        outcome.expect_err("the call was accepted")
    }
}

fn first_difference(a: &[u8], b: &[u8], from: usize) -> Option<usize> {
    let chunk = a[from..].chunks(64).zip(b[from..].chunks(64)).position(|(a, b)| a != b)?;
    (from + 64 * chunk..).find(|&at| a[at] != b[at])
}
