//! The tracer behind the `rdmatrace` command. Data flows one way: sources, frames, analysis, outputs.

pub mod analysis;
pub mod command;
#[cfg(test)]
mod fixtures;
pub mod human;
pub mod model;
pub mod os;
pub mod output;
pub mod recording;
pub mod sim;
pub mod source;
pub mod tui;
