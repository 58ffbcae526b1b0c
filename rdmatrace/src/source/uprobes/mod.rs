//! The eBPF programs on verbs functions: loading them, and putting them on a process's code.

pub mod cost;
pub mod holds;
pub mod hooks;
mod links;
pub mod programs;
mod requirements;
mod tracefs;

pub use links::Linker;
pub use requirements::{check_kernel, check_target, explain, status_field};
