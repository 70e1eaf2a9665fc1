//! All that there is to say of a device's memory: at a failure, or for a run that ended well.

use super::Device;
use super::fragmentation::Fragmentation;
use super::history::{History, Life};
use super::leak::{Finding, Leak};
use super::remedies::{Estimate, Remedy};
use super::shares::{Holder, Share, Weights, by_line, by_module, shares};
use super::timeline::peak;
use crate::describe::device_name;
use gradtape_recorder::read::Rank;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Peak,
    Leak,
    Fragmentation,
}

/// One device's memory.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Account {
    pub rank: u32,
    pub device: String,
    /// The most that tensors took. At a failure, what was alive and the refused request.
    pub peak_bytes: u64,
    pub step: u64,
    pub capacity_bytes: Option<u64>,
    pub requested_bytes: Option<u64>,
    /// An estimate for the rest of the pass that failed too.
    #[serde(skip)]
    pub whole_pass_bytes: Option<u64>,
    /// The allocator's segments at a failure.
    pub reserved_bytes: Option<u64>,
    /// Of the capacity, what the allocator could not have.
    pub outside_bytes: Option<u64>,
    /// These three divide `peak_bytes`. For a run that did not fail they are given on request.
    pub kinds: Vec<Share<super::Kind>>,
    pub modules: Vec<Share>,
    pub lines: Vec<Holder>,
    pub leak: Option<Leak>,
    pub fragmentation: Option<Fragmentation>,
    #[serde(skip)]
    pub(crate) remedies: Vec<Estimate>,
}

impl Account {
    pub(super) fn new(rank: &Rank, device: Device, peak_bytes: u64, step: u64) -> Account {
        let device = device_name(rank, device).to_owned();
        Account { rank: rank.number, device, peak_bytes, step, ..Account::default() }
    }

    /// What tensors can have of the capacity.
    pub fn room_bytes(&self) -> Option<u64> {
        Some(self.capacity_bytes?.saturating_sub(self.outside_bytes.unwrap_or(0)))
    }

    pub(super) fn divide(&mut self, history: &History, weights: &Weights, lives: &[&Life]) {
        self.kinds = shares(lives.iter().map(|life| (life.kind, life.bytes)));
        self.modules = by_module(history, weights, lives);
        self.lines = by_line(history, weights, lives.iter().map(|life| (*life, life.bytes)));
    }

    pub(super) fn add_leak(&mut self, finding: Finding) {
        self.remedies.insert(0, (Remedy::DropReference(finding.leak.kept.place.clone()), peak(finding.mended)));
        self.leak = Some(finding.leak);
    }
}
