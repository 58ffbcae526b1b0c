//! Pages: all that is known of one thing, as lines to scroll through.

mod counters;
mod objects;
mod prose;
mod settings;

pub use objects::{ep, evd, ia, port};
pub use prose::{brief, event, finding, health, help, latest_events, output};
