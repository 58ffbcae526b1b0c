//! Looks into a process without disturbing it: its memory, its files, and the verbs objects that it has.

pub mod foresight;
pub mod image;
pub mod memory;
pub mod placement;
pub mod scan;
