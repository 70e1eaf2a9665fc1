//! CUDA, through the driver alone. It compiles the embedded PTX for whichever GPU is there.

mod api;
mod context;
mod engine;
mod errors;
mod health;
mod streams;

pub use engine::Cuda;
pub use errors::{is_device_error, is_immediate, sticky_code};
pub use health::health;
pub use streams::Streams;

use crate::driver::Description;
use api::Api;
use std::ffi::CStr;

const MULTIPROCESSOR_COUNT: u32 = 16;
const CAPABILITY_MAJOR: u32 = 75;
const CAPABILITY_MINOR: u32 = 76;

fn describe(api: &Api, number: i32) -> Result<Description, String> {
    let (mut device, mut name, mut uuid, mut memory, mut version) = (0, [0u8; 256], [0; 16], 0, 0);
    // SAFETY: each call writes only to the variable that it is given, and the name keeps its last 0.
    unsafe {
        api.check((api.device)(&mut device, number))?;
        api.check((api.device_name)(name.as_mut_ptr().cast(), 255, device))?;
        api.check((api.device_uuid)(&mut uuid, device))?;
        api.check((api.device_memory)(&mut memory, device))?;
        api.check((api.driver_version)(&mut version))?;
    }
    let attribute = |which: u32| {
        let mut value = 0;
        // SAFETY: likewise.
        api.check(unsafe { (api.device_attribute)(&mut value, which, device) }).map(|()| value)
    };
    let major = attribute(CAPABILITY_MAJOR)?;
    let minor = attribute(CAPABILITY_MINOR)?;
    let digits = uuid.map(|byte| format!("{byte:02x}"));
    let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| digits[part].concat()).join("-");
    Ok(Description {
        name: format!("cuda:{number}"),
        model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        driver: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        memory_bytes: memory as u64,
        has_f64: true,
        units: attribute(MULTIPROCESSOR_COUNT)? as u64,
        facts: vec![("capability", format!("{major}.{minor}")), ("uuid", format!("GPU-{uuid}"))],
    })
}

pub fn describe_all() -> Result<Vec<Description>, String> {
    let (api, mut count) = (Api::get()?, 0);
    // SAFETY: it writes only the count.
    api.check(unsafe { (api.device_count)(&mut count) })?;
    (0..count).map(|number| describe(api, number)).collect()
}
