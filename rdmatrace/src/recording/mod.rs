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
/// The most JSON objects, and the most other values, in one line. They bound the memory that reading it takes.
const MOST_OBJECTS: usize = 2 << 20;
const MOST_VALUES: usize = 16 << 20;
/// The most text between two keyframes, less one line. It bounds what a reader must hold.
const LONGEST_STRETCH: u64 = 256 << 20;

/// Whether `line` is within the limits.
fn fits(line: &[u8]) -> bool {
    line.len() as u64 <= LONGEST_LINE
        && memchr::memchr2_iter(b'{', b'[', line).nth(MOST_VALUES / 2).is_none()
        && memchr::memchr_iter(b'{', line).nth(MOST_OBJECTS).is_none()
        && memchr::memchr_iter(b',', line).nth(MOST_VALUES).is_none()
}
