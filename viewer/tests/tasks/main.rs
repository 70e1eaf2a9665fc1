//! What a user does with the viewer, by clicks and keys, on runs whose faults were planted.

mod failures;
mod files;
mod layout;
mod moving;
mod ranks;
mod runs;
mod window;
