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

/// A device, as its driver describes it.
pub type Listing = Description;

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
pub fn list(api: Api) -> Result<Vec<Listing>, String> {
    let found = if api == Api::Cuda { cuda::describe_all() } else { opencl::describe_all() }?;
    if found.is_empty() { Err("the driver finds no device".to_owned()) } else { Ok(found) }
}

/// `cuda` alone is `cuda:0`.
fn find(name: &str) -> Result<(Api, usize, Description), OpenError> {
    let missing = |reason| OpenError::Missing { name: name.trim().to_owned(), reason };
    let (prefix, number) = name.split_once(':').unwrap_or((name, "0"));
    let api = Api::ALL.into_iter().find(|api| api.prefix().eq_ignore_ascii_case(prefix.trim()));
    let (api, number) = api
        .zip(number.trim().parse::<usize>().ok())
        .ok_or_else(|| missing("a device is cpu, cuda:N or opencl:N".to_owned()))?;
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
            Api::Cuda => Box::new(cuda::open(number, None)?),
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
