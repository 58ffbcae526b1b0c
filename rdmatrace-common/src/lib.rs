//! What the tracer, its eBPF programs and its inline wrappers agree on: the catalogue of counters,
//! the layouts of verbs objects and of our own tables, and the code that counts.

#![no_std]

pub mod buckets;
pub mod catalogue;
pub mod kernel;
