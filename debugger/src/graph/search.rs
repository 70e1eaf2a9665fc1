//! Finding ops in a sheet, and in the steps beyond it.

use super::{Row, Sheet};
use crate::{Error, unanswerable};
use bytesize::ByteSize;
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    /// Words that must all match. A plain one may match the name, module, line, shape or parameter. `op:`, `module:` and
    /// `line:` ask for one of them, and `>1MB` for results of at least that size.
    pub text: String,
    pub only_non_finite: bool,
    pub with_views: bool,
}

fn has(text: &str, word: &str) -> bool {
    text.as_bytes().windows(word.len().max(1)).any(|part| word.is_empty() || part.eq_ignore_ascii_case(word.as_bytes()))
}

/// `41` is line 41 of any file, and `train.py:41` is not line 410.
fn is_line(line: &str, word: &str) -> bool {
    match word.rsplit_once(':').map_or(word, |(_, number)| number).parse::<u32>() {
        Ok(number) => line.ends_with(&format!(":{number}")) && has(line, word),
        Err(_) => has(line, word),
    }
}

impl Sheet {
    /// The rows that pass a filter, in order.
    pub fn search(&self, filter: &Filter) -> Vec<u32> {
        let is_wanted =
            |row: &Row| (filter.with_views || !row.is_view) && (!filter.only_non_finite || row.health.is_bad());
        let mut rows: Vec<_> = (0..self.rows.len() as u32).filter(|&row| is_wanted(self.row(row))).collect();
        for word in filter.text.split_whitespace() {
            if let Some(least) = word.strip_prefix('>') {
                // A size that is still being typed excludes nothing.
                let least = least.parse::<ByteSize>().map_or(0, |size| size.0);
                rows.retain(|&row| self.row(row).bytes >= least);
                continue;
            }
            let named = word.split_once(':').filter(|(field, _)| ["op", "module", "line"].contains(field));
            let (field, word) = named.unwrap_or(("", word));
            let asks = |name: &str| field.is_empty() || field == name;
            let site_matches = self.sites.iter().map(|site| {
                (asks("op") && has(site.place.op.as_deref().unwrap_or(&site.name), word))
                    || (asks("module")
                        && [&site.place.module, &site.place.module_class].into_iter().flatten().any(|it| has(it, word)))
                    || (asks("line") && [&site.line, &site.inner_line].into_iter().any(|line| is_line(line, word)))
            });
            let site_matches: Vec<_> = site_matches.collect();
            let tensor_matches = |row| has(self.shape(row), word) || self.label(row).is_some_and(|it| has(it, word));
            rows.retain(|&row| site_matches[self.row(row).site as usize] || (field.is_empty() && tensor_matches(row)));
        }
        rows
    }

    /// The nearest op after this one, or before it, that raised or gave a NaN or an Inf that was not asked for.
    ///
    /// It goes on through the other steps until `is_wanted` says to stop.
    pub fn next_bad(
        &self,
        rank: &Rank,
        from: EventId,
        forwards: bool,
        is_wanted: &dyn Fn() -> bool,
    ) -> Option<EventId> {
        let find = |sheet: &Sheet| {
            let mut bad = sheet.rows.iter().filter(|row| row.health.is_bad()).map(|row| row.id);
            if forwards { bad.find(|&op| op > from) } else { bad.rfind(|&op| op < from) }
        };
        let (mut found, mut searched) = (find(self), self.events.clone());
        while found.is_none() && is_wanted() {
            let (beyond, _) = match forwards {
                true => rank.events(searched.end..rank.end_event()).next()?,
                false => rank.events(EventId(0)..searched.start).next_back()?,
            };
            let next = Sheet::window(rank, beyond);
            // A forged trace's passes may lie in any order.
            if !next.contains(&beyond) {
                return None;
            }
            found = find(&Sheet::flat(rank, next.clone()));
            searched = next;
        }
        found
    }
}

/// The ops of a step that pass a filter, causes first.
pub fn ops_in_step(rank: &Rank, step: u64, filter: &Filter) -> Result<Vec<EventId>, Error> {
    let Some(events) = rank.steps.events_in(step) else {
        let last = rank.steps.passes().last().map_or(0, |last| last.step);
        return unanswerable(format!("the run ended before step {step}; its last is {last}"));
    };
    let (mut found, mut next, mut has_ops) = (Vec::new(), events.start, false);
    // It goes by the events that are there, since a pass may claim any number.
    let window_from = |next| rank.events(next..events.end).next().map(|(first, _)| Sheet::window(rank, first));
    while let Some(window) = window_from(next).filter(|it| it.end > next) {
        next = window.end;
        let sheet = Sheet::flat(rank, window);
        has_ops |= !sheet.rows.is_empty();
        found.extend(sheet.search(filter).into_iter().map(|row| sheet.row(row).id));
    }
    match !has_ops && rank.is_rotated(events) {
        true => {
            unanswerable(format!("the ops of step {step} were rotated out; `gradtape layers` still has its layers"))
        }
        false => Ok(found),
    }
}
