//! What a launcher tells each of its processes.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;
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
const RESTARTS: [&str; 2] = ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"];

/// A process's place among those that were started with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub rank: u32,
    /// 0 if it is not known.
    pub world_size: u32,
    /// Processes with different ids are not ranks of one attempt. `None` for one that knows of no others.
    pub id: Option<u64>,
    /// The same in all processes that one command started. Empty if it is not known.
    pub job: String,
    pub restarts: u32,
}

/// What a process knows of its place besides its environment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    /// Its number among the workers that its parent started, and that parent's id.
    pub worker: Option<(u32, u32)>,
    /// Its rank and the world size, if it has joined its peers.
    pub joined: Option<(u32, u32)>,
}

impl Launch {
    pub const JOB_VARIABLE: &str = "GRADTAPE_JOB";
    /// A recorded process leaves its rank and world size in this, as in `1/4`.
    pub const PARENT_PLACE_VARIABLE: &str = "GRADTAPE_PARENT_PLACE";

    pub fn new_job() -> String {
        format!("{:016x}", RandomState::new().hash_one((std::process::id(), SystemTime::now())))
    }

    pub fn from_environment(process: Process) -> Launch {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Launch::described_by(&std::env::vars_os().filter_map(text).collect(), process)
    }

    pub fn described_by(variables: &BTreeMap<String, String>, Process { worker, joined }: Process) -> Launch {
        let get = |name: &str| variables.get(name).map(|value| value.trim());
        let number = |name| get(name)?.parse::<u32>().ok();
        let hash = |facts: &[Option<&str>]| {
            xxh3_64(Vec::from_iter(facts.iter().map(|it| it.unwrap_or(""))).join("\n").as_bytes())
        };
        let [own, others @ ..] = PLACES.map(|(rank, size)| (number(rank), number(size)));
        let scheduled = others.into_iter().find_map(|(rank, size)| rank.zip(size));
        let (job, sibling) = (get(Launch::JOB_VARIABLE), worker.map(|(number, _)| number));
        let restarts = RESTARTS.into_iter().filter_map(number).fold(0, u32::saturating_add);
        let launch =
            |(rank, world_size), id| Launch { rank, world_size, id, job: job.unwrap_or("").to_owned(), restarts };
        let parent = worker.map(|(_, parent)| parent.to_string());
        let family = job.map(|_| hash(&[job, parent.as_deref()]));
        // Lightning's rank 0 starts the others itself, and has by then begun the attempt as if it were alone.
        if let (None, Some(rank)) = (own.0.or(sibling), number("LOCAL_RANK"))
            && scheduled.is_none_or(|(_, size)| size == 1)
            && joined.is_none_or(|(joined, _)| joined == rank)
        {
            return launch(joined.unwrap_or((rank, own.1.unwrap_or(0))), family);
        }
        // A worker inherits the scheduler's variables from its parent, so they do not tell it from its siblings.
        let (rank, world_size) = joined.unwrap_or(match (own.0.or(sibling), scheduled) {
            (None, Some(place)) => place,
            (rank, _) => (rank.unwrap_or(0), own.1.unwrap_or(0)),
        });
        if get(Launch::PARENT_PLACE_VARIABLE) == Some(&format!("{rank}/{world_size}")) {
            return launch((sibling.unwrap_or(0), 0), family);
        }
        // Each of torchrun's nodes is a job of its own, and counts restarts for itself.
        let is_one_node = get("LOCAL_WORLD_SIZE").is_some() && get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE");
        let local = [job, get("TORCHELASTIC_RESTART_COUNT")].map(|fact| fact.filter(|_| is_one_node));
        let world = hash(&[&SHARED.map(get)[..], &local].concat());
        launch((rank, world_size), if world_size > 1 { Some(world) } else { family })
    }
}
