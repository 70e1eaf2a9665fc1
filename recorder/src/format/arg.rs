use super::NameId;
use serde::{Deserialize, Serialize};

/// One token of an argument list. Positional arguments come first, then each keyword before its value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arg {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Complex(f64, f64),
    Text(NameId),
    /// A dtype, layout, memory format or the like, by its name in `torch`.
    Constant(NameId),
    Device(NameId),
    Generator,
    /// The op's next input.
    Tensor,
    /// This many values follow, and make one list.
    List(u32),
    /// A sparse tensor of the named layout. Three values follow: its shape, whether it is coalesced, and its parts.
    Sparse(NameId),
    Keyword(NameId),
    /// Something that a trace cannot hold, by its type's name.
    Opaque(NameId),
}

impl Arg {
    pub fn name(&self) -> Option<NameId> {
        use Arg::*;
        match *self {
            Text(id) | Constant(id) | Device(id) | Sparse(id) | Keyword(id) | Opaque(id) => Some(id),
            None | Bool(_) | Int(_) | Float(_) | Complex(..) | Generator | Tensor | List(_) => Option::None,
        }
    }
}
