//! Frames as JSON Lines: a header, then a line per frame. docs/formats.md describes the layout.
//!
//! What is read back is exactly the stream of frames that was written, wherever keyframes and files divide it.

mod buckets;
mod delta;
mod files;
mod header;
mod line;
mod player;
mod reader;
pub mod schema;
mod text;
mod writer;

pub use files::{Destination, Rotation};
pub use player::Player;
pub use reader::{Mark, Reader, open};
pub use writer::Writer;

/// The longest line, in bytes: a keyframe of about 100,000 busy QPs.
const LONGEST_LINE: u64 = 256 << 20;
/// The most text between two keyframes, less one line. It bounds what a reader must hold.
const LONGEST_STRETCH: u64 = 256 << 20;
