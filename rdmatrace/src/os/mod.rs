//! What every layer needs of the operating system: files, streams, helper processes, and who ran us.

pub mod caller;
pub mod helper;
pub mod private_file;
pub mod stream;
