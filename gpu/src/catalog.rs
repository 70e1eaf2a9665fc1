//! Finding devices, and opening them by name.

use crate::driver::{Description, Driver};
use crate::{Gpu, cuda, opencl, self_test};

/// A way to reach GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// For NVIDIA's.
    Cuda,
    /// For all others.
    OpenCl,
}

impl Api {
    /// Both.
    pub const ALL: [Api; 2] = [Api::Cuda, Api::OpenCl];

    /// What its devices' names begin with.
    pub fn prefix(self) -> &'static str {
        if self == Api::Cuda { "cuda" } else { "opencl" }
    }
}

/// Why a device cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum OpenError {
    /// No driver knows it.
    #[error("there is no device {name}: {reason}")]
    Missing {
        /// As it was asked for.
        name: String,
        /// What there is in its place.
        reason: String,
    },
    /// It cannot run the kernels, or they give other bits on it than on the CPU.
    #[error("{name} is refused: {reason}")]
    Refused {
        /// With its model.
        name: String,
        /// What went wrong.
        reason: String,
    },
}

/// The devices of one kind, or why there are none.
pub fn list(api: Api) -> Result<Vec<Description>, String> {
    let found = if api == Api::Cuda { cuda::describe_all() } else { opencl::describe_all() }?;
    if found.is_empty() { Err("the driver finds no device".to_owned()) } else { Ok(found) }
}

/// A device's name as PyTorch and the engine write it, from any of the ways in which it is typed.
///
/// `cuda` is `cuda:0`, and a number alone is a GPU's. `gpu:N` is left for whoever opens it to resolve.
pub fn plain_name(typed: &str) -> String {
    let name = typed.trim().trim_start_matches('/').to_lowercase();
    let kind = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let number = Some(&name[kind.len()..]).filter(|digits| !digits.is_empty()).map_or(Ok(0), str::parse::<u32>);
    match (kind.trim_end_matches([':', ' ']), number) {
        ("cpu", Ok(0)) => "cpu".to_owned(),
        (kind @ ("cuda" | "opencl" | "gpu"), Ok(number)) => format!("{kind}:{number}"),
        ("", Ok(number)) if kind.is_empty() && !name.is_empty() => format!("gpu:{number}"),
        _ => name,
    }
}

/// CUDA if it has a device, and else OpenCL.
fn api_of_any_gpu() -> Result<Api, String> {
    let Err(of_cuda) = list(Api::Cuda) else { return Ok(Api::Cuda) };
    list(Api::OpenCl).map(|_| Api::OpenCl).map_err(|of_opencl| format!("for CUDA, {of_cuda}; for OpenCL, {of_opencl}"))
}

fn find(name: &str) -> Result<(Api, usize, Description), OpenError> {
    let missing = |reason| OpenError::Missing { name: name.trim().to_owned(), reason };
    let plain = plain_name(name);
    let (prefix, number) = plain.split_once(':').unwrap_or_default();
    let api = match prefix {
        "gpu" => Some(api_of_any_gpu().map_err(missing)?),
        _ => Api::ALL.into_iter().find(|api| api.prefix() == prefix),
    };
    let (api, number) = api
        .zip(number.parse::<usize>().ok())
        .ok_or_else(|| missing("a device is cpu, gpu, cuda:N or opencl:N".to_owned()))?;
    let all = list(api).map_err(missing)?;
    let others = || all.iter().map(|other| format!("{} ({})", other.name, other.model)).collect::<Vec<_>>().join(", ");
    all.get(number)
        .map(|found| (api, number, found.clone()))
        .ok_or_else(|| missing(format!("there is only {}", others())))
}

fn start(name: &str, check: impl FnOnce(&mut Gpu) -> Result<(), String>) -> Result<Gpu, OpenError> {
    let (api, number, description) = find(name)?;
    let name = format!("{} ({})", description.name, description.model);
    let opened = || {
        let driver: Box<dyn Driver> = match api {
            Api::Cuda => Box::new(cuda::Cuda::open(number)?),
            Api::OpenCl => Box::new(opencl::open(number, description.has_f64)?),
        };
        let mut gpu = Gpu::new(description, driver).map_err(|error| error.to_string())?;
        check(&mut gpu).map(|()| gpu)
    };
    opened().map_err(|mut reason: String| {
        let gaps = if api == Api::OpenCl { opencl::admitted_gaps(number) } else { Vec::new() };
        if !gaps.is_empty() {
            reason += &format!(". It says that it lacks {}", gaps.join(" and "));
        }
        OpenError::Refused { name, reason }
    })
}

/// The device of a name such as `cuda:0` or `opencl:1`, if it passes the [`self_test`].
pub fn open(name: &str) -> Result<Gpu, OpenError> {
    start(name, |gpu| self_test(gpu, 1))
}

/// The same without the self-test, for tests of the kernels themselves.
pub fn open_untested(name: &str) -> Result<Gpu, OpenError> {
    start(name, |_| Ok(()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_device_has_one_name_however_it_is_typed() {
        let typed = ["CPU", "cpu:0", " Cuda ", "cuda:1", "CUDA1", "gpu", "/GPU:2", "3", "mps", "cpu:1", "cuda:-1", ""];
        let plain =
            ["cpu", "cpu", "cuda:0", "cuda:1", "cuda:1", "gpu:0", "gpu:2", "gpu:3", "mps", "cpu:1", "cuda:-1", ""];
        assert_eq!(typed.map(super::plain_name), plain);
    }
}
