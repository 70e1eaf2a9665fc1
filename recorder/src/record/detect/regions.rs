//! Which calls of compiled code are worth running again, beside those of a step that is kept.

use crate::format::EventId;
use std::collections::VecDeque;

const MOST_REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct SuspectCalls {
    calls: VecDeque<EventId>,
    has_news: bool,
}

impl SuspectCalls {
    pub fn add(&mut self, call: EventId) {
        if self.calls.len() == MOST_REMEMBERED {
            self.calls.pop_front();
        }
        self.calls.push_back(call);
        self.has_news = true;
    }

    pub fn contains(&self, call: EventId) -> bool {
        self.calls.contains(&call)
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }
}
