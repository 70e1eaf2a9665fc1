//! The steps that the user has asked for by number.

use crate::format::Update;

/// Only a reader can number steps for certain. Here an optimizer has stopped once others have made so many updates.
const MOST_UPDATES_BETWEEN: u64 = 64;

#[derive(Default)]
pub struct Wishes {
    steps: Vec<u64>,
    completed: u64,
    /// The optimizer whose updates count, and the others' since its latest.
    lead: Option<u32>,
    others: u64,
}

impl Wishes {
    pub fn new(steps: Vec<u64>) -> Wishes {
        Wishes { steps, ..Wishes::default() }
    }

    pub fn updated(&mut self, Update { optimizer, count }: Update) {
        self.others += 1;
        match (self.lead, optimizer) {
            (None, _) => (self.lead, self.completed, self.others) = (optimizer, count, 0),
            (_, None) => self.others -= 1,
            (lead, own) if lead == own => (self.completed, self.others) = (self.completed + 1, 0),
            _ if self.others > MOST_UPDATES_BETWEEN => {
                (self.lead, self.completed, self.others) = (optimizer, self.completed + self.others, 0);
            }
            _ => {}
        }
    }

    pub fn has_this_step(&self) -> bool {
        self.steps.contains(&self.completed)
    }
}
