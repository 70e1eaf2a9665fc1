//! Noticing a loss or a gradient norm that leaps from the level of the passes before it.
//!
//! How far is a leap depends on the run: it must be several times anything that those passes did themselves.

use crate::format::{EventId, Leap, NameId, Spike};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// The level is the median of so few passes that it follows a falling loss.
const LEVEL_PASSES: usize = 5;
/// The level may be low by chance, so a leap must also clear the highest of this many.
const LATEST_PASSES: usize = 16;
const NOISE_PASSES: usize = 64;
const LEAST_NOISE_PASSES: usize = 6;
/// A leap is this many times the noise, and more while there are few passes to know the noise from.
const TIMES_NOISE: f64 = 2.5;
const TIMES_NOISE_OVER_PASSES: f64 = 32.0;
/// The least rise that counts, as a share of the level.
const LEAST_LOSS_RISE: f64 = 0.5;
const LEAST_NORM_RISE: f64 = 2.0;
/// A value that stays up for this many passes is the new level.
const LONGEST_SPIKE: u32 = 8;

#[derive(Default)]
struct Series {
    latest: VecDeque<f64>,
    /// How far each of the latest values was from its level, as a share of that.
    noise: VecDeque<f64>,
    passes_up: u32,
}

fn push(ring: &mut VecDeque<f64>, value: f64, most: usize) {
    if ring.len() == most {
        ring.pop_front();
    }
    ring.push_back(value);
}

impl Series {
    fn level(&self) -> Option<f64> {
        let mut sorted = Vec::from_iter(self.latest.iter().copied().rev().take(LEVEL_PASSES));
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied().filter(|&level| level != 0.0)
    }

    /// Values that leap are left out of the level and the noise, so that one spike does not hide the next.
    fn add(&mut self, value: f64, least_rise: f64) -> Option<Leap> {
        if let Some(usual) = self.level() {
            let (rise, known) = ((value - usual) / usual.abs(), self.noise.len());
            let noise = self.noise.iter().copied().fold(0.0, f64::max);
            let needed = least_rise.max(noise * (TIMES_NOISE + TIMES_NOISE_OVER_PASSES / known as f64));
            let clears = self.latest.iter().all(|&earlier| value - earlier > earlier.abs() * least_rise);
            if known >= LEAST_NOISE_PASSES && rise > needed && clears {
                self.passes_up += 1;
                if self.passes_up == LONGEST_SPIKE {
                    (self.latest, self.passes_up) = ([value].into(), 0);
                }
                return Some(Leap { value, usual });
            }
            push(&mut self.noise, rise.abs(), NOISE_PASSES);
        }
        self.passes_up = 0;
        push(&mut self.latest, value, LATEST_PASSES);
        None
    }
}

/// The passes of one call to backward. A GAN has two, with unlike losses.
#[derive(Default)]
struct Curves {
    /// The storage of its first parameter. Another means another model, as in a new trial.
    model: Option<EventId>,
    loss: Series,
    gradient_norm: Series,
    is_up: bool,
}

#[derive(Default)]
pub struct Spikes(FxHashMap<NameId, Curves>);

impl Spikes {
    /// Takes the loss and the gradient norm of a call to backward. Gives a spike at its first pass only.
    pub fn add(
        &mut self,
        place: NameId,
        model: Option<EventId>,
        values: [Option<f64>; 2],
        now: EventId,
    ) -> Option<Spike> {
        let curves = self.0.entry(place).or_default();
        if curves.model != model {
            *curves = Curves { model, ..Curves::default() };
        }
        let [loss, gradient_norm] = values.map(|value| value.filter(|it| it.is_finite()));
        let loss = loss.and_then(|value| curves.loss.add(value, LEAST_LOSS_RISE));
        let gradient_norm = gradient_norm.and_then(|value| curves.gradient_norm.add(value, LEAST_NORM_RISE));
        let was_up = std::mem::replace(&mut curves.is_up, loss.or(gradient_norm).is_some());
        (curves.is_up && !was_up).then_some(Spike { before: now, loss, gradient_norm })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use xxhash_rust::xxh3::xxh3_64;

    fn leaps(values: impl IntoIterator<Item = f64>) -> Vec<usize> {
        let mut series = Series::default();
        values.into_iter().enumerate().filter_map(|(at, it)| series.add(it, LEAST_LOSS_RISE).map(|_| at)).collect()
    }

    /// As a squared error is over a batch of this size.
    fn noisy(at: usize, batch: usize) -> f64 {
        let uniform = |draw: usize| (xxh3_64(&draw.to_le_bytes()) >> 11) as f64 / (1u64 << 53) as f64;
        (0..batch).map(|sample| -(1.0 - uniform(at * batch + sample)).ln()).sum::<f64>() / batch as f64
    }

    #[test]
    fn noise_is_no_spike() {
        for batch in [4, 32, 1024] {
            assert_eq!(leaps((0..5000).map(|at| noisy(at, batch))), [0; 0], "{batch}");
        }
    }

    #[test]
    fn a_spike_shows_on_a_falling_or_a_negative_loss_and_does_not_hide_the_next() {
        let bump = |at| f64::from(at == 60 || at == 70);
        assert_eq!(
            leaps((0..100).map(|at| 0.95f64.powi(at as i32) * noisy(at, 64) * (1.0 + 5.0 * bump(at)))),
            [60, 70]
        );
        assert_eq!(leaps((0..100).map(|at| noisy(at, 1024) - 3.0 + 4.0 * bump(at))), [60, 70]);
    }

    #[test]
    fn a_value_that_stays_up_becomes_the_level() {
        let level = |at: usize| [1.0, 5.0, 30.0][at / 50];
        assert_eq!(leaps((0..150).map(level)), Vec::from_iter((50..58).chain(100..108)));
    }
}
