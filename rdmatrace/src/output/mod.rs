//! Writes reports as text and as data.

pub mod human;
pub mod json;
