//! Everything that reads the live system, and the sampler that turns it into frames.

mod arch;
pub mod bpf;
pub mod btf;
mod capabilities;
mod control;
mod datapath;
pub mod descriptor;
pub mod draft;
mod embedded;
pub mod kernel;
pub mod launch;
pub mod netlink;
pub mod paced;
pub mod ports;
mod process;
pub mod process_env;
pub mod sampler;
mod session;
mod slots;
pub mod sysfs;
pub mod targets;
pub mod tracer;
mod uprobes;

use draft::Draft;
use targets::Targets;

/// Something that is read once per frame. One that cannot run says why in the draft's health, and the rest go on.
pub trait Source: Send {
    /// Writes what it knows into `draft`. It must not wait for anything slow, except on the `last` frame.
    fn sample(&mut self, draft: &mut Draft, targets: &mut Targets, last: bool);
}
