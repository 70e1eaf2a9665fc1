//! What a launcher tells each of its processes.

use std::collections::BTreeMap;
use xxhash_rust::xxh3::xxh3_64;

/// The variables for the rank and the world size: PyTorch's own, then those of `srun`, Open MPI and MPICH.
const PLACES: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
];
/// These are the same on all nodes of a launch. The master's address is not, since it may call itself `localhost`.
const SHARED: [&str; 5] = ["TORCHELASTIC_RUN_ID", "MASTER_PORT", "WORLD_SIZE", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"];

/// A process's place among those that were started with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub rank: u32,
    /// 0 if it is not known.
    pub world_size: u32,
    /// Processes with different ids were not started together. `None` for one that runs alone.
    pub id: Option<u64>,
}

impl Launch {
    /// `worker` is the process's number among those that its parent started, if it is one of them.
    pub fn from_environment(worker: Option<u32>) -> Launch {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Launch::described_by(&std::env::vars_os().filter_map(text).collect(), worker)
    }

    pub fn described_by(variables: &BTreeMap<String, String>, worker: Option<u32>) -> Launch {
        let get = |name: &str| variables.get(name).map(|value| value.trim());
        let number = |name| get(name)?.parse::<u32>().ok();
        let [own, others @ ..] = PLACES.map(|(rank, size)| (number(rank), number(size)));
        let scheduled = others.into_iter().find_map(|(rank, size)| rank.zip(size));
        // Lightning's rank 0 starts the others itself, and has by then begun the attempt as if it were alone.
        if let (None, Some(rank @ 1..)) = (own.0.or(worker), number("LOCAL_RANK"))
            && scheduled.is_none_or(|(_, size)| size == 1)
        {
            return Launch { rank, world_size: own.1.unwrap_or(0), id: None };
        }
        // A worker inherits the scheduler's variables from its parent, so they do not tell it from its siblings.
        let (rank, world_size) = match (own.0.or(worker), scheduled) {
            (None, Some(place)) => place,
            (rank, _) => (rank.unwrap_or(0), own.1.unwrap_or(0)),
        };
        // Each of torchrun's nodes counts restarts for itself.
        let restarts = get("TORCHELASTIC_RESTART_COUNT").filter(|_| get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE"));
        let facts = SHARED.map(get).into_iter().chain([restarts]).map(Option::unwrap_or_default);
        let id = (world_size > 1).then(|| xxh3_64(Vec::from_iter(facts).join("\n").as_bytes()));
        Launch { rank, world_size, id }
    }
}
