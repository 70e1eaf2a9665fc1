//! One connection, which all that is open at its address shares, so that a password is asked for once.

use super::Address;
use super::cache::Cache;
use super::listing::Listing;
use super::protocol::{Key, Listed, Payload, Request};
use super::ssh::Ssh;
use crate::format::chunk::Header;
use crate::lock::Mutex;
use crate::read::{Chunk, Elsewhere, OpenError, Source, Trace};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());
static FIRST_DROPPED: OnceLock<(String, String)> = OnceLock::new();

struct Line {
    ssh: Ssh,
    listing: Listing,
    /// Of this listing, once it has been asked for.
    damaged: Option<FxHashSet<Key>>,
}

pub(super) struct Link {
    address: Address,
    line: Mutex<Line>,
    /// It has a lock of its own, so that what is here already never waits for what is on its way.
    cache: Mutex<Cache>,
    why_dropped: OnceLock<String>,
}

fn open_links() -> Vec<Arc<Link>> {
    let mut links = LINKS.lock();
    links.retain(|link| link.strong_count() > 0);
    links.iter().filter_map(Weak::upgrade).collect()
}

/// Fails if any connection of this process has dropped. It is for a command, which does not try again.
pub fn check_connections() -> Result<(), OpenError> {
    FIRST_DROPPED.get().map_or(Ok(()), |(host, reason)| Err(dropped(host, reason)))
}

fn dropped(host: &str, reason: &str) -> OpenError {
    OpenError::Dropped { host: host.to_owned(), reason: reason.to_owned() }
}

impl Link {
    pub fn to(address: &Address) -> Result<Arc<Link>, OpenError> {
        if let Some(link) = open_links().into_iter().find(|link| link.address == *address && link.check().is_ok()) {
            return Ok(link);
        }
        let line = Mutex::new(Line { ssh: Ssh::connect(&address.host)?, listing: Listing::default(), damaged: None });
        let cache =
            Mutex::new(Cache::open(address).map_err(|cause| OpenError::Io { path: std::env::temp_dir(), cause })?);
        let link = Arc::new(Link { address: address.clone(), line, cache, why_dropped: OnceLock::new() });
        LINKS.lock().push(Arc::downgrade(&link));
        Ok(link)
    }

    fn over_line<T>(&self, talk: impl FnOnce(&mut Line) -> io::Result<T>) -> Result<T, OpenError> {
        let mut line = self.line.lock();
        self.check()?;
        talk(&mut line).map_err(|_| {
            let (host, reason) = (&self.address.host, self.why_dropped.get_or_init(|| line.ssh.last_words()));
            FIRST_DROPPED.get_or_init(|| (host.clone(), reason.clone()));
            dropped(host, reason)
        })
    }

    /// As it stands now. `typed` is what to call it.
    pub fn trace(self: Arc<Link>, typed: &Path) -> Result<Trace, OpenError> {
        let (source, mut ranks) = (Arc::new(Source::Elsewhere(self.clone())), BTreeMap::<_, Vec<_>>::new());
        let listed = self.over_line(|Line { ssh, listing, damaged }| {
            *damaged = None;
            ssh.ask(&Request::List { path: self.address.path.clone() })?;
            let listed = ssh.answer()?;
            if let Listed::Trace(changes) = &listed {
                listing.apply(changes);
            }
            for &header in listing.headers() {
                let chunk = Chunk { source: Arc::clone(&source), payload: 0, header };
                ranks.entry((header.attempt, header.rank)).or_default().push(chunk);
            }
            Ok(listed)
        })?;
        match listed {
            Listed::NotFound => Err(OpenError::NotFound(typed.to_owned())),
            Listed::Refused(reason) => Err(OpenError::Refused { host: self.address.host.clone(), reason }),
            Listed::Trace(changes) => Trace {
                path: typed.to_owned(),
                is_folder: changes.is_folder,
                bytes: changes.bytes,
                version: changes.version,
                unreadable: changes.unreadable,
                attempts: changes.attempts,
                ranks,
                stopped: changes.stopped.into_iter().collect(),
                elsewhere: Some(self),
            }
            .accepted(),
        }
    }

    fn fetch(&self, needed: &Header, Line { ssh, listing, .. }: &mut Line) -> io::Result<Option<Vec<u8>>> {
        // It may have come while this thread waited for the line.
        let mut found = self.cache.lock().get(needed);
        if found.is_none() {
            let wanted = listing.wanted_with(needed, |header| self.cache.lock().has(header));
            ssh.ask(&Request::Read(wanted.iter().map(Header::key).collect()))?;
            for header in &wanted {
                let Some(payload) = ssh.answer::<Payload>()? else { continue };
                self.cache.lock().put(header, &payload);
                found = found.or((header == needed).then(|| payload.into_vec()));
            }
        }
        Ok(found)
    }
}

impl Elsewhere for Link {
    fn payload(&self, header: &Header) -> Option<Vec<u8>> {
        let cached = self.cache.lock().get(header);
        cached.or_else(|| self.over_line(|line| self.fetch(header, line)).ok()?)
    }

    fn is_intact(&self, header: &Header) -> bool {
        let ask = |Line { ssh, damaged, .. }: &mut Line| {
            if damaged.is_none() {
                ssh.ask(&Request::Verify)?;
                *damaged = Some(ssh.answer()?);
            }
            Ok(damaged.iter().all(|keys| !keys.contains(&header.key())))
        };
        self.over_line(ask).unwrap_or(false)
    }

    fn check(&self) -> Result<(), OpenError> {
        self.why_dropped.get().map_or(Ok(()), |reason| Err(dropped(&self.address.host, reason)))
    }
}
