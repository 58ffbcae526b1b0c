//! A named cause.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Subject;

/// How much a finding matters, from least to most.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Something that we cannot see.
    Info,
    /// Work is slow or at risk.
    Warning,
    /// Work failed or is stuck.
    Error,
}

impl Severity {
    /// Its name in every output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
}

/// What is wrong with one object, why, and what to do. It outlives the object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The stable name of its kind, such as "peer-lost".
    pub id: String,
    pub severity: Severity,
    /// When it arose.
    pub time_ns: u64,
    /// When it was last seen to go on.
    #[serde(skip)]
    pub seen_ns: u64,
    #[serde(flatten)]
    pub subject: Subject,
    /// Whether the cause is proven rather than likely.
    pub proven: bool,
    /// The cause, in one sentence.
    pub summary: String,
    pub evidence: BTreeMap<String, serde_json::Value>,
    /// The next step.
    pub advice: String,
}
