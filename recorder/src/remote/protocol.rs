//! What `gradtape serve` and its reader say to each other. Each message is a length, and then MessagePack.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::collections::BTreeSet;
use std::io::{self, Read, Write};

/// The server's first line. The number changes whenever the messages do.
pub const GREETING: &str = "gradtape serves 1";
const MOST_BYTES: u32 = 1 << 30;

/// A hash of a chunk's header, which has the run's id and the payload's checksum.
pub type Key = u64;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The answer is a [`Listed`].
    List { path: String },
    /// The answer is a [`Payload`] for each.
    Read(Vec<Key>),
    /// The answer is the keys of which no copy is intact.
    Verify,
}

/// `None` if the chunk is damaged or gone.
pub type Payload = Option<ByteBuf>;

#[derive(Serialize, Deserialize)]
pub enum Listed {
    Trace(Changes),
    NotFound,
    Refused(String),
}

/// Of chunks, it has only what has changed since the last one, so that following a long run costs little.
#[derive(Serialize, Deserialize)]
pub struct Changes {
    pub added_headers: ByteBuf,
    pub removed: Vec<Key>,
    pub is_folder: bool,
    pub bytes: u64,
    pub version: u16,
    pub unreadable: Vec<String>,
    pub attempts: BTreeSet<u32>,
    pub stopped: Vec<((u32, u32), String)>,
}

pub fn send<T: Serialize>(to: &mut impl Write, message: &T) -> io::Result<()> {
    let bytes = rmp_serde::to_vec(message).map_err(io::Error::other)?;
    to.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
    to.write_all(&bytes)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u32::from_le_bytes(length).min(MOST_BYTES).into()).read_to_end(&mut bytes)?;
    rmp_serde::from_slice(&bytes).map_err(io::Error::other)
}
