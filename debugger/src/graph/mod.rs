//! A step's data flow, as a viewer shows it.
//!
//! A [`Sheet`] is the step's ops in a compact table, nested into [`Group`]s. A [`Scene`] is the picture of it in which
//! some groups are open. Only those are laid out, and each has few children, so the size of the step hardly matters.

mod flows;
mod groups;
mod layered;
mod scene;
mod search;
mod sheet;

pub use layered::Link;
pub use scene::{Item, Scene, View};
pub use search::{Filter, ops_in_step};
pub use sheet::{Group, Health, Member, Row, Sheet, SiteText, short_name};
