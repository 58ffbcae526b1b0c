//! Looks into a process without disturbing it: its memory, its files, and the verbs objects that it has.

pub mod foresight;
pub mod image;
pub mod memory;
pub mod scan;
pub mod seized;
pub mod text;
