//! Cuts contiguous rows into narrow panels, each of which is then contiguous as a whole.

use crate::Simd;
use crate::cpu::copy::Grid;
use crate::cpu::routine::{Routine, compiled};
use crate::cpu::tensor::Pointer;
use crate::simd::prefetch;

/// The rows that are read side by side: few enough for one set of the first cache.
const BURST: usize = 8;

/// `from` has `rows` rows that reach over `count` panels, and `to` has room for them all, one after the other.
pub struct Panels {
    pub to: Pointer,
    pub from: Grid,
    pub rows: usize,
    pub count: usize,
}

/// `None` for a width that no full tile has.
pub fn cutter(level: Simd, width_bytes: usize) -> Option<unsafe fn(&Panels)> {
    Some(match width_bytes {
        24 => compiled::<Cut<24>>(level),
        48 => compiled::<Cut<48>>(level),
        64 => compiled::<Cut<64>>(level),
        256 => compiled::<Cut<256>>(level),
        _ => return None,
    })
}

struct Cut<const WIDTH_BYTES: usize>;

impl<const WIDTH_BYTES: usize> Routine for Cut<WIDTH_BYTES> {
    type Arguments = Panels;

    #[inline(always)]
    unsafe fn run(_: Simd, &Panels { to, from, rows, count }: &Panels) {
        for top in (0..rows).step_by(BURST) {
            for panel in 0..count {
                for row in top..rows.min(top + BURST) {
                    let source = from.start.add(row * from.row_pitch + panel * WIDTH_BYTES);
                    // The rows are too short for the processor to see their next lines coming.
                    for line in 0..WIDTH_BYTES.div_ceil(64) {
                        prefetch(source.add(2 * BURST * from.row_pitch + 64 * line).0);
                    }
                    let target = to.add((panel * rows + row) * WIDTH_BYTES);
                    // SAFETY: one row of a panel, on each side.
                    unsafe { target.0.copy_from_nonoverlapping(source.0, WIDTH_BYTES) };
                }
            }
        }
    }
}
