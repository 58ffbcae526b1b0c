//! What the tracer, its eBPF programs and its inline wrappers agree on: the catalogue of counters,
//! the layouts of verbs objects and of our own tables, and the code that counts.

#![no_std]

pub mod buckets;
pub mod calls;
pub mod catalogue;
pub mod cookie;
pub mod count;
pub mod functions;
pub mod hold;
#[cfg(target_arch = "x86_64")]
pub mod inline;
pub mod kernel;
pub mod request;
pub mod tables;
pub mod verbs;
pub mod word;

/// Stands for this crate's sources, and so for every layout in it. Each embedded object holds the one that it was built
/// with, and the tracer refuses an object without its own.
pub const FINGERPRINT: [u8; 16] = *env!("FINGERPRINT").as_bytes().first_chunk().expect("it has 16 digits");
