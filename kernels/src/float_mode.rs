//! Shields arithmetic from a host program that has set flush-to-zero or another rounding mode.

use std::hint::black_box;

/// Runs `work` in the default floating-point mode, then gives the thread its own mode back.
#[inline(always)]
pub(crate) fn with_ieee_mode<R>(work: impl FnOnce() -> R) -> R {
    let host_mode = control::read();
    if control::is_ieee(host_mode) { work() } else { switched(host_mode, work) }
}

#[cold]
fn switched<R>(host_mode: control::Mode, work: impl FnOnce() -> R) -> R {
    struct Restore(control::Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            control::write(self.0);
        }
    }

    let _restore = Restore(host_mode);
    control::write(control::IEEE);
    // The compiler doesn't know that arithmetic depends on the mode, and could move it across the switches.
    black_box(black_box(work)())
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    /// The MXCSR register.
    pub type Mode = u32;
    pub const IEEE: Mode = 0x1f80;
    const EXCEPTION_FLAGS: Mode = 0x3f;

    #[inline]
    pub fn is_ieee(mode: Mode) -> bool {
        mode & !EXCEPTION_FLAGS == IEEE
    }

    #[inline]
    pub fn read() -> Mode {
        let mut mode = 0;
        // SAFETY: the instruction writes four bytes to `mode`, and every x86-64 processor has it.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Mode) {
        // SAFETY: `mode` is the one that Rust assumes, or the one that this thread already had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    /// The FPCR register.
    pub type Mode = u64;
    pub const IEEE: Mode = 0;

    #[inline]
    pub(crate) fn is_ieee(mode: Mode) -> bool {
        mode == IEEE
    }

    #[inline]
    pub fn read() -> Mode {
        let mode;
        // SAFETY: any program may read this register.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub fn write(mode: Mode) {
        // SAFETY: `mode` is the one that Rust assumes, or the one that this thread already had.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack, preserves_flags)) };
    }
}

/// Other processors keep the mode that they have.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub type Mode = u8;
    pub const IEEE: Mode = 0;

    pub(crate) fn is_ieee(_: Mode) -> bool {
        true
    }

    pub fn read() -> Mode {
        IEEE
    }

    pub fn write(_: Mode) {}
}
