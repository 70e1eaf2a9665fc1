//! Completing traces when the process exits with their devices alive, as after `process::exit` or in a `static`.

use crate::Device;
use crate::device::WeakDevice;
use parking_lot::Mutex;
use std::sync::Once;

static RECORDING: Mutex<Vec<WeakDevice>> = Mutex::new(Vec::new());

// SAFETY: this is C's signature, and the call only stores a pointer to a function, which lives for ever.
unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn close_all() {
    let devices = std::mem::take(&mut *RECORDING.lock());
    let _ =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| devices.iter().for_each(WeakDevice::close_recording)));
}

pub fn watch(device: &Device) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| _ = atexit(close_all));
    let mut recording = RECORDING.lock();
    recording.retain(WeakDevice::is_alive);
    recording.push(device.downgrade());
}
