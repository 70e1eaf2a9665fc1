//! Claiming a place in a trace, for any front end.

use gradtape_recorder::Harmless;
use gradtape_recorder::format::{Facts, Summary};
use gradtape_recorder::record::{Options, Recording};
use gradtape_recorder::write::{FolderError, Launch, Process, RankFolder, Share, Writer};
use pyo3::exceptions::{PyFileExistsError, PyOSError};
use pyo3::prelude::*;
use std::path::PathBuf;

/// Mirrors `gradtape._options.Opening`.
#[derive(FromPyObject)]
pub struct Opening {
    path: PathBuf,
    place_in_world: Option<(u32, u32)>,
    worker: Option<(u32, u32)>,
    harmless: Vec<String>,
    environment: Facts,
    max_size: Option<u64>,
    tells_all: bool,
    keep: Vec<u64>,
}

impl Opening {
    /// `options` has what is true of the front end. Also gives the attempt, the rank and the number of ranks.
    pub fn begin(mut self, options: Options) -> PyResult<(Recording, (u32, u32, u32))> {
        let launch = Launch::from_environment(Process { worker: self.worker, joined: self.place_in_world });
        let world_size = launch.world_size.max(1);
        let id = launch.id.filter(|_| world_size > 1);
        self.environment.extend(id.map(|id| ("launch".to_owned(), format!("{id:016x}"))));
        let folder = RankFolder::claim(&self.path, &launch).map_err(|error| match error {
            FolderError::Io { .. } => PyOSError::new_err(error.to_string()),
            _ => PyFileExistsError::new_err(error.to_string()),
        })?;
        // Every rank has the same good news.
        let tells_all = self.tells_all && launch.rank == 0;
        let harmless = self.harmless.iter().map(|place| Harmless::parse(place)).collect();
        let options = Options {
            world_size,
            job: launch.job,
            restarts: launch.restarts,
            harmless,
            tells_all,
            keep: self.keep,
            ..options
        };
        let mut recording = Recording::new(Writer::within(&folder, Share::new(self.max_size, world_size))?, options);
        recording.summarise(Summary::Environment(self.environment));
        // A process that dies at once must not look like one that was never recorded.
        recording.flush();
        Ok((recording, (folder.attempt, launch.rank, launch.world_size)))
    }
}
