//! What there is to compute on, and whether it gives the CPU's bits.

use gradtape_gpu::{Api, OpenError};
use gradtape_kernels::{Cpu, Device, Simd};
use serde::Serialize;

#[derive(Serialize)]
pub struct Found {
    pub name: String,
    pub model: String,
    pub driver: String,
    pub memory_bytes: u64,
    /// Why it cannot be used, unless it passed the self-test.
    pub refused: Option<String>,
}

#[derive(Serialize)]
pub struct Missing {
    pub api: &'static str,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Survey {
    pub devices: Vec<Found>,
    pub missing: Vec<Missing>,
}

fn processor() -> Found {
    let facts = Cpu::new(1, Simd::best()).facts();
    let fact = |wanted| facts.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.clone());
    Found {
        name: "cpu".to_owned(),
        model: fact("model").unwrap_or(std::env::consts::ARCH.to_owned()),
        driver: fact("simd").unwrap_or_default(),
        memory_bytes: gradtape_engine::Device::cpu().memory().capacity,
        refused: None,
    }
}

pub fn survey() -> Survey {
    let mut survey = Survey { devices: vec![processor()], missing: Vec::new() };
    for api in Api::ALL {
        match gradtape_gpu::list(api) {
            Err(reason) => survey.missing.push(Missing { api: api.prefix(), reason }),
            Ok(listed) => survey.devices.extend(listed.into_iter().map(|device| {
                let refused = gradtape_gpu::open(&device.name).err();
                let refused =
                    refused.map(|(OpenError::Missing { reason, .. } | OpenError::Refused { reason, .. })| reason);
                Found {
                    name: device.name,
                    model: device.model,
                    driver: device.driver,
                    memory_bytes: device.memory_bytes,
                    refused,
                }
            })),
        }
    }
    survey
}
