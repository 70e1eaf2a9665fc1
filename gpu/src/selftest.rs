//! The self-test: every primitive, through the kernels that training uses, against the CPU's bits.
//!
//! Ordinary numbers are too kind. These are arbitrary bit patterns, subnormals, zeros, infinities and NaNs.

use crate::Gpu;
use crate::report::agree;
use gradtape_kernels::{
    Address, Builder, Class, Combine, Cpu, DType, Device, DeviceError, Expr, Fold, Layout, Operand, Segment, Simd, View,
};

const ELEMENTS: u64 = 256;
/// More than one block of a reduction, and one piece of a product.
const LONG: u64 = 4096 + 67;

type Formula = for<'b> fn([Expr<'b>; 3]) -> Expr<'b>;

const ARITHMETIC: [(&str, Formula); 11] = [
    ("addition", |[a, b, _]| a + b),
    ("multiplication", |[a, b, _]| a * b),
    ("a product and a difference", |[a, b, c]| a * b - c),
    ("a fused multiply-add", |[a, b, c]| a.mul_add(b, c)),
    ("division", |[a, b, _]| a / b),
    ("a remainder", |[a, b, _]| a % b),
    ("a power", |[a, b, _]| a.abs().pow(b)),
    ("min and max", |[a, b, c]| a.min(b).max(-c)),
    ("a comparison", |[a, b, c]| a.unless(a.lt(b) ^ b.le(c) | a.eq(c), b)),
    ("a cast", |[a, b, _]| a.cast(Class::I64) + b.cast(Class::F32).cast(Class::Bool)),
    ("the generator", |[a, ..]| a.builder().random(u64::MAX / 3, u64::MAX / 5, a.class())),
];

const FUNCTIONS: [(&str, Formula); 11] = [
    ("a square root", |[a, ..]| a.abs().sqrt()),
    ("rounding", |[a, b, c]| a.floor() + b.ceil() * c.trunc() - a.round()),
    ("exp", |[a, ..]| a.exp()),
    ("expm1", |[a, ..]| a.expm1()),
    ("log", |[a, ..]| a.abs().log()),
    ("log1p", |[a, ..]| a.log1p()),
    ("tanh", |[a, ..]| a.tanh()),
    ("erf", |[a, ..]| a.erf()),
    ("sin", |[a, ..]| a.sin()),
    ("cos", |[a, ..]| a.cos()),
    ("atan2", |[a, b, _]| a.atan2(b)),
];

#[derive(Clone, Copy)]
enum Contents {
    Hostile,
    /// Finite, and of a size that sums and products survive.
    Ordinary,
    Below(u64),
}

/// The operands of one call, which lie in one segment. The last is its output.
struct Case<'a> {
    gpu: &'a mut Gpu,
    cpu: Cpu,
    /// Of SplitMix64.
    state: u64,
    image: Vec<u8>,
    operands: Vec<Operand>,
}

impl Case<'_> {
    fn draw(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn element(&mut self, dtype: DType, contents: Contents) -> u64 {
        let (bits, width) = (self.draw(), 8 * dtype.size_bytes() as u32);
        let of_dtype = |value: f64| match dtype {
            DType::F64 => value.to_bits(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F16 => half::f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => half::bf16::from_f32(value as f32).to_bits().into(),
            _ => value as i64 as u64,
        };
        match (contents, self.draw() % 8) {
            (Contents::Below(bound), _) => bits % bound,
            (Contents::Hostile, 0) => {
                of_dtype([0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 2.5][bits as usize % 8])
            }
            (Contents::Hostile, 1) => bits >> (64 - width / 2),
            (Contents::Hostile, 2..5) => bits,
            _ => of_dtype(bits as i64 as f64 / (1u64 << 60) as f64),
        }
    }

    fn with(&mut self, dtype: DType, shape: &[u64], contents: Contents) -> &mut Self {
        let (layout, offset) = (Layout::contiguous(dtype, shape), self.image.len() as u64);
        for _ in 0..layout.numel() {
            let bits = self.element(dtype, contents);
            self.image.extend(&bits.to_le_bytes()[..dtype.size_bytes()]);
        }
        self.image.resize(self.image.len().next_multiple_of(64), 0);
        self.operands.push(Operand { address: Address { segment: Segment(0), offset }, layout });
        self
    }

    /// Makes the call on both devices, and compares the outputs, with the statistics that each finds for its own.
    fn compare(
        &mut self,
        what: &str,
        call: impl Fn(&mut dyn Device, &[Operand]) -> Result<(), DeviceError>,
    ) -> Result<(), String> {
        let (image, mut operands) = (std::mem::take(&mut self.image), std::mem::take(&mut self.operands));
        let layout = operands[operands.len() - 1].layout.clone();
        let what = format!("{what} in {}", operands[0].layout.dtype);
        let mut run = |device: &mut dyn Device| {
            let segment = device.allocate(image.len() as u64)?;
            operands.iter_mut().for_each(|operand| operand.address.segment = segment);
            let (output, mut bytes) = (&operands[operands.len() - 1], Vec::new());
            let done = (device.write(Address { segment, offset: 0 }, &image))
                .and_then(|()| call(device, &operands))
                .and_then(|()| device.read(output.address, layout.span().end, &mut bytes))
                .and_then(|()| device.measure(output));
            device.release(segment);
            done.map(|stats| (bytes, stats))
        };
        let fails = |error| format!("{what} fails: {error}");
        let ((expected, truth), (found, measured)) =
            (run(&mut self.cpu).map_err(fails)?, run(self.gpu).map_err(fails)?);
        let (size, one) = (layout.dtype.size_bytes(), Layout::contiguous(layout.dtype, &[]));
        let is_nan =
            |bytes: &[u8]| View::new(bytes, &one).is_ok_and(|view| view.stats(&gradtape_kernels::Serial).nan == 1);
        let mut wrong =
            found.chunks(size).zip(expected.chunks(size)).filter(|(a, b)| a != b && !(is_nan(a) && is_nan(b)));
        if let Some((found, expected)) = wrong.next() {
            let [found, expected] =
                [found, expected].map(|bytes| bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect::<String>());
            let (count, all) = (1 + wrong.count(), layout.numel());
            return Err(format!(
                "{what} gives other bits than the CPU for {count} of {all} values, such as {found} for {expected}"
            ));
        }
        match agree(measured, truth, 1e-4 * truth.rms + f64::MIN_POSITIVE) {
            true => Ok(()),
            false => Err(format!("the statistics of {} are {measured:?}, and on the CPU {truth:?}", layout.dtype)),
        }
    }

    fn formula(&mut self, what: &str, dtype: DType, result: DType, formula: Formula, count: u64) -> Result<(), String> {
        let (builder, class) = (Builder::default(), Class::of(dtype).unwrap_or(Class::I64));
        let program = builder.finish(&[formula([0, 1, 2].map(|number| builder.input(number, class)))]);
        for dtype in [dtype, dtype, dtype, result] {
            self.with(dtype, &[count], Contents::Hostile);
        }
        self.compare(what, |device, operands| device.map(&program, &operands[..3], &operands[3..]))
    }

    fn fold(&mut self, fold: Fold, dtype: DType, contents: Contents, shape: [u64; 2]) -> Result<(), String> {
        let builder = Builder::default();
        let program = builder.finish(&[builder.input(0, Class::of(dtype).unwrap_or(Class::I64))]);
        self.with(dtype, &shape, contents).with(
            if fold == Fold::ArgMax { DType::I64 } else { dtype },
            &shape[..1],
            contents,
        );
        self.compare(&format!("a reduction by {fold:?}"), |device, operands| {
            device.reduce(&program, &shape, &operands[..1], &[(fold, operands[1].clone())])
        })
    }

    fn product(
        &mut self,
        dtype: DType,
        contents: Contents,
        [batch, rows, terms, columns]: [u64; 4],
    ) -> Result<(), String> {
        self.with(dtype, &[batch, rows, terms], contents).with(dtype, &[batch, terms, columns], contents);
        self.with(dtype, &[batch, rows, columns], contents).with(dtype, &[batch, rows, columns], contents);
        self.compare("a matrix product", |device, all| device.matmul(&all[0], &all[1], Some(&all[2]), &all[3]))
    }

    fn lines(&mut self, dtype: DType, lines: u64) -> Result<(), String> {
        let (long, short) = ([lines, 37], [lines, 11]);
        self.with(dtype, &long, Contents::Ordinary).with(dtype, &long, Contents::Hostile);
        self.compare("a running sum", |device, all| device.scan(Fold::Sum, &all[0], &all[1]))?;
        self.with(dtype, &long, Contents::Hostile).with(DType::I64, &long, Contents::Hostile);
        self.compare("a sort", |device, all| device.sort(true, &all[0], &all[1]))?;
        self.with(dtype, &short, Contents::Hostile).with(DType::I64, &long, Contents::Below(11)).with(
            dtype,
            &long,
            Contents::Hostile,
        );
        self.compare("a gather", |device, all| device.gather(&all[0], &all[1], &all[2]))?;
        self.with(dtype, &long, Contents::Ordinary).with(DType::I64, &long, Contents::Below(11)).with(
            dtype,
            &short,
            Contents::Ordinary,
        );
        self.compare("a scatter", |device, all| device.scatter(Combine::Add, &all[0], &all[1], &all[2]))
    }
}

/// Says what differs, unless the device gives the CPU's bits. `size` multiplies the amount of data.
pub fn self_test(gpu: &mut Gpu, size: u64) -> Result<(), String> {
    use DType::*;
    let (has_f64, units) = (gpu.description.has_f64, gpu.description.units);
    let mut case = Case { gpu, cpu: Cpu::new(1, Simd::best()), state: size, image: Vec::new(), operands: Vec::new() };
    let floats = &[F32, F64][..1 + usize::from(has_f64)];
    for &dtype in floats.iter().chain(&[I64]) {
        for (what, formula) in ARITHMETIC.iter().chain(FUNCTIONS.iter().filter(|_| dtype != I64)) {
            case.formula(what, dtype, dtype, *formula, ELEMENTS * size)?;
        }
    }
    for narrow in [F16, BF16, I32, I16, I8, U8, Bool] {
        case.formula("widening", narrow, F32, |[a, ..]| a, ELEMENTS * size)?;
        case.formula(&format!("narrowing to {narrow}"), F32, narrow, |[a, ..]| a, ELEMENTS * size)?;
    }
    for &dtype in floats {
        case.fold(Fold::Sum, dtype, Contents::Ordinary, [size, LONG])?;
        case.fold(Fold::Sum, dtype, Contents::Hostile, [64 * size, 3])?;
        case.fold(Fold::ArgMax, dtype, Contents::Hostile, [16 * size, 9])?;
        case.product(dtype, Contents::Ordinary, [size, 3, 1024 + 21, 2])?;
        case.product(dtype, Contents::Hostile, [size, 67, 2, 9])?;
    }
    case.product(F16, Contents::Ordinary, [size, 5, 19, 7])?;
    // This many tiles bring out the large ones.
    case.product(F32, Contents::Ordinary, [units.min(512), 65, 17, 66])?;
    case.lines(F32, 3 * size)?;
    if size > 1 {
        [F16, BF16, I32, U8].into_iter().chain(floats.get(1).copied()).try_for_each(|dtype| case.lines(dtype, size))?;
    }
    Ok(())
}
