//! The discrete Fourier transform of one line of any length, in `n log n` steps.

use std::f64::consts::TAU;

/// The real part, and then the imaginary one.
pub type Number = [f64; 2];

fn times([a, b]: Number, [c, d]: Number) -> Number {
    [a * c - b * d, a * d + b * c]
}

pub fn conj([re, im]: Number) -> Number {
    [re, -im]
}

/// `exp(-2 pi i step / steps)`, which is exact on the axes.
fn root(step: u128, steps: u128) -> Number {
    let (quarters, rest) = (4 * step / steps % 4, 4 * step % steps);
    let (sin, cos) = libm::sincos(TAU / 4.0 * rest as f64 / steps as f64);
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters as usize]
}

/// Cooley and Tukey's method, for a power of two.
struct Butterflies {
    /// The first half of the roots of unity.
    roots: Vec<Number>,
}

impl Butterflies {
    fn new(length: usize) -> Butterflies {
        Butterflies { roots: (0..length / 2).map(|step| root(step as u128, length as u128)).collect() }
    }

    fn run(&self, line: &mut [Number]) {
        let bits = line.len().trailing_zeros();
        for at in 1..line.len() {
            let mirrored = at.reverse_bits() >> (usize::BITS - bits);
            if at < mirrored {
                line.swap(at, mirrored);
            }
        }
        for half in (0..bits).map(|bit| 1 << bit) {
            for block in line.chunks_exact_mut(2 * half) {
                let (evens, odds) = block.split_at_mut(half);
                let roots = self.roots.iter().step_by(self.roots.len() / half);
                for ((even, odd), &root) in evens.iter_mut().zip(odds).zip(roots) {
                    let ([a, b], [c, d]) = (*even, times(*odd, root));
                    (*even, *odd) = ([a + c, b + d], [a - c, b - d]);
                }
            }
        }
    }
}

/// Any other length than a power of two becomes a convolution with a chirp, by Bluestein's method.
pub struct Plan {
    butterflies: Butterflies,
    /// Both are empty for a power of two.
    chirp: Vec<Number>,
    spectrum: Vec<Number>,
}

impl Plan {
    /// How many numbers a plan and its line hold at most, for each element of the length.
    pub const MOST_NUMBERS: i64 = 12;

    /// `length` is not 0.
    pub fn new(length: usize) -> Plan {
        if length.is_power_of_two() {
            return Plan { butterflies: Butterflies::new(length), chirp: Vec::new(), spectrum: Vec::new() };
        }
        let (padded, steps) = ((2 * length - 1).next_power_of_two(), 2 * length as u128);
        let chirp: Vec<Number> = (0..length as u128).map(|at| root(at * at % steps, steps)).collect();
        let (butterflies, mut spectrum) = (Butterflies::new(padded), vec![[0.0; 2]; padded]);
        for (at, &value) in chirp.iter().enumerate() {
            let share = conj(value).map(|part| part / padded as f64);
            (spectrum[at], spectrum[(padded - at) % padded]) = (share, share);
        }
        butterflies.run(&mut spectrum);
        Plan { butterflies, chirp, spectrum }
    }

    /// The forward transform, with no factor, of a line of the plan's length.
    pub fn run(&self, line: &mut Vec<Number>) {
        if self.chirp.is_empty() {
            return self.butterflies.run(line);
        }
        line.iter_mut().zip(&self.chirp).for_each(|(value, &chirp)| *value = times(*value, chirp));
        line.resize(self.spectrum.len(), [0.0; 2]);
        self.butterflies.run(line);
        // Between two conjugations, the forward transform is the inverse one.
        line.iter_mut().zip(&self.spectrum).for_each(|(value, &factor)| *value = conj(times(*value, factor)));
        self.butterflies.run(line);
        line.truncate(self.chirp.len());
        line.iter_mut().zip(&self.chirp).for_each(|(value, &chirp)| *value = times(conj(*value), chirp));
    }
}
