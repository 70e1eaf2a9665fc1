//! Writing plain data as a pickle of protocol 2.
//!
//! Crates that do this share nothing, and in a snapshot each stack recurs thousands of times.

use rustc_hash::FxHashMap;
use std::io::{self, Write};
use std::rc::Rc;

/// JavaScript reads these files, and counts exactly only up to here.
const LARGEST_NUMBER: u64 = (1 << 53) - 1;

#[derive(Clone)]
pub(super) enum Object {
    Bool(bool),
    Number(u64),
    Word(&'static str),
    Text(String),
    List(Vec<Object>),
    Dict(Vec<(&'static str, Object)>),
    /// Written once, and referred to after that.
    Shared(Rc<Object>),
}

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Word(&'static str),
    Shared(*const Object),
}

struct Pickler<'w> {
    out: &'w mut dyn Write,
    memo: FxHashMap<Identity, u32>,
}

impl Pickler<'_> {
    fn code(&mut self, opcode: &[u8], argument: &[u8]) -> io::Result<()> {
        self.out.write_all(opcode)?;
        self.out.write_all(argument)
    }

    fn text(&mut self, text: &str) -> io::Result<()> {
        self.code(b"X", &(text.len() as u32).to_le_bytes())?;
        self.out.write_all(text.as_bytes())
    }

    fn once(&mut self, identity: Identity, write: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        if let Some(&number) = self.memo.get(&identity) {
            return self.code(b"j", &number.to_le_bytes());
        }
        write(self)?;
        let number = self.memo.len() as u32;
        self.memo.insert(identity, number);
        self.code(b"r", &number.to_le_bytes())
    }

    fn object(&mut self, object: &Object) -> io::Result<()> {
        match object {
            Object::Bool(flag) => self.out.write_all(if *flag { b"\x88" } else { b"\x89" }),
            Object::Number(number) => match i32::try_from(*number) {
                Ok(small) => self.code(b"J", &small.to_le_bytes()),
                Err(_) => self.code(b"\x8a\x07", &LARGEST_NUMBER.min(*number).to_le_bytes()[..7]),
            },
            Object::Word(word) => self.once(Identity::Word(word), |pickler| pickler.text(word)),
            Object::Text(text) => self.text(text),
            Object::Shared(shared) => self.once(Identity::Shared(Rc::as_ptr(shared)), |pickler| pickler.object(shared)),
            Object::List(items) => {
                self.out.write_all(b"]")?;
                // A reader may pass each batch as the arguments of one call.
                for batch in items.chunks(1000) {
                    self.out.write_all(b"(")?;
                    batch.iter().try_for_each(|item| self.object(item))?;
                    self.out.write_all(b"e")?;
                }
                Ok(())
            }
            Object::Dict(entries) => {
                self.out.write_all(b"}(")?;
                for (key, value) in entries {
                    self.object(&Object::Word(key))?;
                    self.object(value)?;
                }
                self.out.write_all(b"u")
            }
        }
    }
}

pub(super) fn dump(object: &Object, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(b"\x80\x02")?;
    Pickler { out, memo: FxHashMap::default() }.object(object)?;
    out.write_all(b".")
}
