//! All that knows a register or an instruction.

mod x86_64;

pub use x86_64::*;
