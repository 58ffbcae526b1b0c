//! How the posts and polls of one process are counted. The rest of the tracer asks this, and not which engine runs.

pub mod inline;

use self::inline::Wrappers;
use crate::model::Engine;

/// The data path of one address space.
pub enum DataPath {
    /// Uprobes on the provider's functions count it, in BPF maps.
    Probes,
    /// Wrappers inside the process count it, in a table that we share with it.
    Wrappers(Box<Wrappers>),
    /// Nothing counts it, because the wrappers could not be shown to be safe in this process.
    Refused,
}

impl DataPath {
    /// That of a new address space, under an `engine` that sees calls.
    pub fn new(engine: Engine) -> Self {
        if engine == Engine::Inline { Self::Wrappers(Box::default()) } else { Self::Probes }
    }

    /// Whether the provider's data functions need uprobes. If not, a thread has to wait for us to be wrapped.
    pub fn is_probed(&self) -> bool {
        matches!(self, Self::Probes)
    }

    /// The wrappers, if those count it.
    pub fn wrappers(&self) -> Option<&Wrappers> {
        if let Self::Wrappers(wrappers) = self { Some(wrappers) } else { None }
    }

    /// The same, to change.
    pub fn wrappers_mut(&mut self) -> Option<&mut Wrappers> {
        if let Self::Wrappers(wrappers) = self { Some(wrappers) } else { None }
    }
}
