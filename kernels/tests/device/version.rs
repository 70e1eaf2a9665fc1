//! Pins the bits that no naive code can check, so that they are the same on every processor and in every release.

use gradtape_kernels::{Builder, Class, DType, Device, KERNELS_VERSION};

use crate::arena::{Arena, devices};
use crate::formulas::{BINARY, UNARY, binary, unary};

/// If these change, so must `KERNELS_VERSION`.
const DIGESTS: (u32, [u64; 2]) = (1, [0x3ce6_6e46_e501_05f4, 0x46b0_2de2_04e3_faef]);

#[test]
fn the_functions_keep_their_bits() {
    for mut device in devices() {
        let digests = [(DType::F32, Class::F32), (DType::F64, Class::F64)].map(|(dtype, class)| {
            let builder = Builder::default();
            let uniform = |draw| builder.random(1, draw, class);
            let [x, y] = [0, 1].map(|draw| (uniform(draw) - 0.5) / (uniform(draw + 2) * uniform(draw + 4)));
            let mut results: Vec<_> = UNARY[8..].iter().map(|&op| unary(op, x)).collect();
            results.extend(BINARY[4..7].iter().map(|&op| binary(op, x.abs(), y)));
            results.extend([x.exp().sin(), y.atan2(x)]);

            let mut arena = Arena::default();
            let outputs: Vec<_> = results.iter().map(|_| arena.contiguous(dtype, &[3000])).collect();
            let program = builder.finish(&results);
            let (digest, _) = arena.run(&mut device, |device| {
                device.map(&program, &[], &outputs).unwrap();
                outputs.iter().fold(0u64, |all, output| all.rotate_left(1) ^ device.measure(output).unwrap().digest)
            });
            digest
        });
        assert_eq!((KERNELS_VERSION, digests), DIGESTS);
    }
}
