//! What NVML knows of a GPU's health. Whatever it cannot tell is left out, since unknown is not zero.

use crate::driver::Facts;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

struct Watch {
    uncorrected_at_start: Option<u64>,
    #[cfg(target_os = "linux")]
    events: Option<nvml_wrapper::EventSet<'static>>,
    #[cfg(target_os = "linux")]
    xids: std::collections::BTreeSet<u64>,
}

fn ecc_errors(device: &Device, kind: MemoryError) -> Option<u64> {
    device.total_ecc_errors(kind, EccCounter::Volatile).ok()
}

impl Watch {
    fn begin(device: &Device<'static>) -> Watch {
        Watch {
            uncorrected_at_start: ecc_errors(device, MemoryError::Uncorrected),
            #[cfg(target_os = "linux")]
            events: device.nvml().create_event_set().ok().and_then(|set| {
                device.register_events(nvml_wrapper::bitmasks::event::EventTypes::CRITICAL_XID_ERROR, set).ok()
            }),
            #[cfg(target_os = "linux")]
            xids: Default::default(),
        }
    }

    #[cfg(target_os = "linux")]
    fn xids(&mut self) -> Option<String> {
        const MOST_EVENTS: usize = 1000;
        let events = self.events.as_ref()?;
        for event in std::iter::from_fn(|| events.wait(0).ok()).take(MOST_EVENTS) {
            if let Some(nvml_wrapper::enums::event::XidError::Value(xid)) = event.event_data {
                self.xids.insert(xid);
            }
        }
        let listed = self.xids.iter().map(u64::to_string).collect::<Vec<_>>().join(", ");
        Some(if listed.is_empty() { "none".to_owned() } else { listed })
    }

    #[cfg(not(target_os = "linux"))]
    fn xids(&mut self) -> Option<String> {
        None
    }
}

/// The state of the GPU with a UUID such as `GPU-1b2c...`, and its errors since this was first called for it.
pub fn health(uuid: &str) -> Facts {
    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    static WATCHES: Mutex<BTreeMap<String, Watch>> = Mutex::new(BTreeMap::new());
    let Some(device) = NVML.as_ref().and_then(|nvml| nvml.device_by_uuid(uuid).ok()) else { return Facts::new() };
    let mut watches = WATCHES.lock().unwrap_or_else(PoisonError::into_inner);
    let watch = watches.entry(uuid.to_owned()).or_insert_with(|| Watch::begin(&device));
    let uncorrected = ecc_errors(&device, MemoryError::Uncorrected);
    let count = |count: Option<u64>| count.map(|count| count.to_string());
    let throttling = device.current_throttle_reasons().ok().map(|reasons| {
        let names: Vec<_> =
            reasons.iter_names().map(|(name, _)| name.to_lowercase()).filter(|name| name != "none").collect();
        if names.is_empty() { "none".to_owned() } else { names.join(", ") }
    });
    let facts = [
        ("driver_version", device.nvml().sys_driver_version().ok()),
        ("ecc_corrected", count(ecc_errors(&device, MemoryError::Corrected))),
        ("ecc_uncorrected", count(uncorrected)),
        (
            "ecc_uncorrected_in_run",
            count(uncorrected.zip(watch.uncorrected_at_start).map(|(now, then)| now.saturating_sub(then))),
        ),
        ("xids", watch.xids()),
        ("celsius", count(device.temperature(TemperatureSensor::Gpu).ok().map(u64::from))),
        ("throttling", throttling),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
