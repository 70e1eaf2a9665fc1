//! `gradtape devices`.

mod check;

use crate::args::Devices;
use crate::output::{answer, progress_bar};
use crate::render;
use crate::survey::survey;
use anyhow::Result;

pub fn run(options: &Devices) -> Result<i32> {
    let bar = progress_bar("Testing devices");
    let survey = survey();
    bar.finish_and_clear();
    answer(options.json, &survey, || render::devices(&survey))?;
    if options.check { check::run(&survey, options.device.as_deref()) } else { Ok(0) }
}
