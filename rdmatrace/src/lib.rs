//! The tracer behind the `rdmatrace` command. Data flows one way: sources, frames, analysis, outputs.

pub mod analysis;
pub mod cli;
pub mod command;
pub mod model;
pub mod os;
pub mod output;
pub mod recording;
pub mod sim;
pub mod source;
#[cfg(test)]
mod specimen;
pub mod tui;
