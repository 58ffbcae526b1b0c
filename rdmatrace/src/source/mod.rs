//! Everything that reads the live system, and the sampler that turns it into frames.

mod arch;
mod attributes;
pub mod bpf;
pub mod btf;
mod capabilities;
mod clock;
mod control;
mod datapath;
pub mod descriptor;
pub mod draft;
mod embedded;
pub mod kernel;
pub mod launch;
mod merge;
pub mod netlink;
pub mod paced;
pub mod ports;
mod process;
pub mod process_env;
mod queues;
pub mod sampler;
mod session;
mod slots;
pub mod sysfs;
pub mod targets;
pub mod tracer;
mod uprobes;
