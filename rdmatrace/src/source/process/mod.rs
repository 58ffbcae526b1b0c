//! Looks into a process without disturbing it: its memory, its files, and the verbs objects that it has.

pub mod image;
pub mod memory;
pub mod predict_ops;
pub mod scan;
pub mod seized;
pub mod text;
pub mod thunks;
