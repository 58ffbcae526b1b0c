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
