//! Philox4x32-10.

use gradtape_kernels::{Builder, Class, DType, Device};

use crate::arena::{Arena, devices};
use crate::value::Value;

fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let (first, second) = (u64::from(counter[0]) * 0xd251_1f53, u64::from(counter[2]) * 0xcd9e_8d57);
        let (first_high, second_high) = ((first >> 32) as u32, (second >> 32) as u32);
        counter = [second_high ^ counter[1] ^ key[0], second as u32, first_high ^ counter[3] ^ key[1], first as u32];
        key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
    }
    counter
}

pub fn uniform(seed: u64, draw: u64, index: u64, class: Class) -> Value {
    let block = index / if class == Class::F32 { 4 } else { 2 };
    let counter = [block as u32, (block >> 32) as u32, draw as u32, (draw >> 32) as u32];
    let words = philox(counter, [seed as u32, (seed >> 32) as u32]);
    let pair = u64::from(words[index as usize % 2 * 2]) | u64::from(words[index as usize % 2 * 2 + 1]) << 32;
    match class {
        Class::F32 => Value::F32((words[index as usize % 4] >> 8) as f32 / (1 << 24) as f32),
        Class::F64 => Value::F64((pair >> 11) as f64 / (1u64 << 53) as f64),
        _ => Value::I64(pair as i64),
    }
}

/// The answers that its authors publish with Random123.
#[test]
fn the_reference_gives_the_known_answers() {
    assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    assert_eq!(philox([u32::MAX; 4], [u32::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    assert_eq!(
        philox([0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344], [0xa409_3822, 0x299f_31d0]),
        [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
    );
}

#[test]
fn devices_give_the_known_answer_for_zeros() {
    let (mut arena, builder) = (Arena::default(), Builder::default());
    let outputs = [arena.contiguous(DType::I64, &[2])];
    arena.expect_bits(&outputs[0], &[0xe169_c58d_6627_e8d5, 0x9b00_dbd8_bc57_ac4c]);
    let program = builder.finish(&[builder.random(0, 0, Class::I64)]);
    arena.check(&mut devices(), |device| device.map(&program, &[], &outputs));
}
