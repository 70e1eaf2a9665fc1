//! What a fork does to the driver: the child cannot use it, and pinned pages that are shared with the child move.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

pub static IS_CHILD: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    pub safe fn pthread_atfork(
        before: extern "C" fn(),
        in_parent: Option<extern "C" fn()>,
        in_child: extern "C" fn(),
    ) -> i32;
}

/// Whether Linux would give a child any of these pages, which it does unless they are marked `MADV_DONTFORK`.
pub fn is_inherited(pages: &Range<usize>) -> bool {
    let (maps, mut overlaps) = (std::fs::read_to_string("/proc/self/smaps").expect("Linux has it"), false);
    maps.lines().any(|line| {
        let ends = line.split([' ', '-']).take(2).map_while(|word| usize::from_str_radix(word, 16).ok());
        if let [start, end] = ends.collect::<Vec<_>>()[..] {
            overlaps = start < pages.end && pages.start < end;
        }
        overlaps && line.starts_with("VmFlags:") && !line.contains(" dc")
    })
}
