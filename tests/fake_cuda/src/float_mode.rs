//! The interpreter runs on its caller's thread, which may flush subnormals to zero. A GPU would not notice that.

#[cfg(target_arch = "x86_64")]
mod control {
    pub const IEEE: u64 = 0x1f80;

    pub fn swap(mode: u64) -> u64 {
        let (new, mut old) = (mode as u32, 0u32);
        // SAFETY: both words are live, and the mode is the default or one that the thread had before.
        unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new, options(nostack)) };
        old.into()
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    pub const IEEE: u64 = 0;

    pub fn swap(mode: u64) -> u64 {
        let old;
        // SAFETY: the mode is the default or one that the thread had before.
        unsafe { std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) mode, options(nostack)) };
        old
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub const IEEE: u64 = 0;

    pub fn swap(mode: u64) -> u64 {
        mode
    }
}

pub fn with_ieee_arithmetic<T>(work: impl FnOnce() -> T) -> T {
    let callers = control::swap(control::IEEE);
    let result = work();
    control::swap(callers);
    result
}
