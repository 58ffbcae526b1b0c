//! Every counter, declared once. All outputs and the reference page come from here.

/// Declares the counters of one scope, as an enum whose order is their order in every table.
///
/// A row is `Variant, "name", Class, Unit, [uDAPL names], "help";`. A [`Limit`] may follow the help, after a comma.
macro_rules! counters {
    ($(#[$doc:meta])* $name:ident in $scope:ident {
        $($variant:ident, $text:literal, $class:ident, $unit:ident, [$($dapl:literal),*], $help:literal $(, $limit:ident($why:literal))?;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $(#[doc = $help] $variant,)*
        }

        impl $name {
            /// The number of counters in this scope.
            pub const COUNT: usize = [$($text),*].len();
        }

        impl $crate::catalogue::Counter for $name {
            const ALL: &'static [Self] = &[$(Self::$variant),*];
            const DEFINITIONS: &'static [$crate::catalogue::Definition] = &[$($crate::catalogue::Definition {
                name: $text,
                scope: $crate::catalogue::Scope::$scope,
                class: $crate::catalogue::Class::$class,
                unit: $crate::catalogue::Unit::$unit,
                dapl: &[$($dapl),*],
                help: $help,
                limit: [$(Some($crate::catalogue::Limit::$limit($why)),)? None][0],
            }),*];

            fn index(self) -> usize {
                self as usize
            }

            fn named(name: &str) -> Option<Self> {
                match name {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

mod ep;
mod evd;
mod ia;
mod port;

pub use ep::{EpCounter, SrqCounter};
pub use evd::EvdCounter;
pub use ia::IaCounter;
pub use port::{Concern, PortMetric, Width, greatest};

/// The kind of object that a counter belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// One process's use of one device.
    Ia,
    /// A queue pair.
    Ep,
    /// A shared receive queue.
    Srq,
    /// A completion queue.
    Evd,
    /// A port of a device, shared by all its users.
    Port,
}

/// How a value behaves over time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Only rises. A window shows its difference.
    Counter,
    /// A present amount.
    Level,
    /// The greatest that a level has been since counting began.
    HighWater,
}

/// What a value is an amount of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Calls, requests, objects or events.
    Count,
    /// Bytes.
    Bytes,
}

/// Why no test moves a counter. Each holds the reason, in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// It cannot be observed from outside a library, and is always unknown.
    Unobservable(&'static str),
    /// It is counted, but only a real card makes it move.
    NeedsHardware(&'static str),
}

impl core::fmt::Display for Limit {
    fn fmt(&self, formatter: &mut core::fmt::Formatter) -> core::fmt::Result {
        match self {
            Self::Unobservable(why) => write!(formatter, "Always unknown. {why}"),
            Self::NeedsHardware(why) => write!(formatter, "Needs hardware. {why}"),
        }
    }
}

/// One row of the catalogue.
#[derive(Clone, Copy, Debug)]
pub struct Definition {
    /// The name in every output.
    pub name: &'static str,
    /// The kind of object that has it.
    pub scope: Scope,
    /// How it behaves over time.
    pub class: Class,
    /// What it is an amount of.
    pub unit: Unit,
    /// The names that uDAPL has for it.
    pub dapl: &'static [&'static str],
    /// What it counts, in a sentence.
    pub help: &'static str,
    /// Why it cannot be observed, or why it needs hardware.
    pub limit: Option<Limit>,
}

/// The counters of one scope.
pub trait Counter: Copy + 'static {
    /// Each counter, in table order.
    const ALL: &'static [Self];
    /// Their definitions, in the same order.
    const DEFINITIONS: &'static [Definition];

    /// This counter's place in a table.
    fn index(self) -> usize;

    /// The counter called `name`.
    fn named(name: &str) -> Option<Self>;

    /// This counter's row of the catalogue.
    fn definition(self) -> &'static Definition {
        &Self::DEFINITIONS[self.index()]
    }
}

/// The whole catalogue.
pub fn definitions() -> impl Iterator<Item = &'static Definition> {
    [
        IaCounter::DEFINITIONS,
        EpCounter::DEFINITIONS,
        SrqCounter::DEFINITIONS,
        EvdCounter::DEFINITIONS,
        PortMetric::DEFINITIONS,
    ]
    .into_iter()
    .flatten()
}
