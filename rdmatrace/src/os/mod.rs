//! What every layer needs of the operating system: files, streams, helper processes, and who ran us.

pub mod helper;
pub mod private_file;
pub mod stream;
pub mod sudo_user;
