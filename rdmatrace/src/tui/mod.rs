//! The dashboard. It shows the reports that a feed gives it, and knows nothing of where they come from.
//!
//! A feed opens a [`Dashboard`], gives it each report, and answers its [`Request`]s. The dashboard has a thread of
//! its own, so a busy feed never holds up a key.

mod app;
mod chart;
mod chrome;
mod feed;
mod history;
pub mod keys;
mod kinds;
mod layout;
mod list;
mod page;
mod screen;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod view_model;
mod watchdog;

pub use feed::{Dashboard, Options, Request};
