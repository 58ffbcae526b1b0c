//! The JSON Schemas of what rdmatrace writes, made from the types. docs/schema holds copies.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};

use super::header::Header;
use super::line::Line;
use crate::model::Report;

/// One line of a recording: the header if it is the first of its file, and else a frame.
#[derive(JsonSchema)]
#[schemars(untagged, title = "rdmatrace recording")]
#[expect(dead_code, reason = "only its schema is used")]
enum AnyLine {
    Header(Box<Header>),
    Frame(Box<Line>),
}

fn written<T: JsonSchema>() -> Schema {
    SchemaSettings::draft2020_12().for_serialize().into_generator().into_root_schema_for::<T>()
}

/// The schema of each line of a recording.
pub fn recording() -> Schema {
    written::<AnyLine>()
}

/// The schema of the JSON report.
pub fn report() -> Schema {
    written::<Report>()
}
