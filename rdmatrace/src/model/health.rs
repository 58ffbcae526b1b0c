//! What was not seen, and what seeing costs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How far the numbers can be trusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    /// Whether no verbs call was missed since counting began.
    pub complete: bool,
    /// Each thing that was missed or cannot be seen.
    pub gaps: Vec<Gap>,
    /// The estimated time that tracing has added to the targets since counting began.
    pub cost_ns: Option<u64>,
}

/// One kind of thing that was missed or cannot be seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The stable name of its kind, such as "events-lost".
    pub id: String,
    /// What is missing and, where there is one, the remedy.
    pub detail: String,
}

impl Default for Health {
    fn default() -> Self {
        Self { complete: true, gaps: Vec::new(), cost_ns: None }
    }
}

impl Health {
    /// Records something that cannot be seen, in place of what was said of that kind before.
    pub fn note(&mut self, id: &str, detail: impl Into<String>) {
        match self.gaps.iter_mut().find(|gap| gap.id == id) {
            Some(gap) => gap.detail = detail.into(),
            None => self.gaps.push(Gap { id: id.to_owned(), detail: detail.into() }),
        }
    }

    /// Like [`Self::note`], where verbs calls were or may have been missed.
    pub fn miss(&mut self, id: &str, detail: impl Into<String>) {
        self.complete = false;
        self.note(id, detail);
    }

    /// Withdraws a note that no longer holds.
    pub fn withdraw(&mut self, id: &str) {
        self.gaps.retain(|gap| gap.id != id);
    }
}
