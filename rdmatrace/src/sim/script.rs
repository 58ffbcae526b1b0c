//! The commands that `sim` takes, one a line.

use std::fmt;
use std::time::Duration;

use super::fields::Field;
use crate::human::parse_time;

/// The commands, for people.
pub const HELP: &str = r#"Commands, one a line, in any case:
  PerformanceSet "NODE"[PORT] ATTRIBUTE.FIELD=VALUE   set a counter, as in ibsim
  Rate "NODE"[PORT] ATTRIBUTE.FIELD=VALUE             raise it by VALUE a second; 0 stops that
  LinkDown "NODE"[PORT]                               take the link down, which halts its rates
  LinkUp "NODE"[PORT]                                 bring it back
  Pause [TIME]                                        let 2s, 500ms or the like pass; else wait for Ctrl-C
  Help, Quit
For example: PerformanceSet "sim0"[1] PortCounters.SymbolErrorCounter=12"#;

/// One port of one node, as a command names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub node: String,
    pub port: u8,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}[{}]", self.node, self.port)
    }
}

/// A value for one counter of one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub place: Place,
    /// The attribute and the field, as they were typed.
    pub name: String,
    pub field: Field,
    pub value: u64,
}

/// What one line asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// An empty line or a comment.
    Nothing,
    Set(Assignment),
    Rate(Assignment),
    Link {
        place: Place,
        up: bool,
    },
    /// None is for ever.
    Pause(Option<Duration>),
    Help,
    Quit,
}

/// The command on `line`, or else what is wrong with it.
pub fn parse(line: &str) -> Result<Command, String> {
    let line = line.trim_start_matches('\u{feff}').trim();
    let (word, rest) =
        line.split_at(line.find(|next: char| next.is_whitespace() || next == '"').unwrap_or(line.len()));
    let rest = rest.trim_start();
    let link = |up| match place(rest)? {
        (place, "") => Ok(Command::Link { place, up }),
        (_, extra) => Err(format!("'{extra}' follows the port; {word} takes nothing more")),
    };
    match word.to_ascii_lowercase().as_str() {
        _ if line.is_empty() || line.starts_with('#') => Ok(Command::Nothing),
        "performanceset" => assignment(rest).map(Command::Set),
        "rate" => assignment(rest).map(Command::Rate),
        "linkdown" => link(false),
        "linkup" => link(true),
        "pause" | "wait" if rest.is_empty() => Ok(Command::Pause(None)),
        "pause" | "wait" => match parse_time(rest) {
            Ok(time) => Ok(Command::Pause(Some(time))),
            Err(expected) => Err(format!("'{rest}' is not a time: {expected}")),
        },
        "help" | "?" => Ok(Command::Help),
        "quit" => Ok(Command::Quit),
        _ => Err(format!("command '{word}' unknown; `Help` lists the commands")),
    }
}

/// The port that `text` starts with, and the rest.
fn place(text: &str) -> Result<(Place, &str), String> {
    let parts = || {
        let (node, rest) = text.strip_prefix('"')?.split_once('"')?;
        Some((node, rest.trim_start().strip_prefix('[')?.split_once(']')?))
    };
    let (node, (port, rest)) =
        parts().ok_or_else(|| format!("expected a node and a port, such as \"sim0\"[1], at '{text}'"))?;
    let port = port.trim().parse().map_err(|_| format!("bad port number {port} at node \"{node}\""))?;
    Ok((Place { node: node.to_owned(), port }, rest.trim_start()))
}

fn assignment(text: &str) -> Result<Assignment, String> {
    let (place, rest) = place(text)?;
    let malformed = || format!("expected ATTRIBUTE.FIELD=VALUE at '{rest}'");
    let (name, value) = rest.split_once('=').ok_or_else(malformed)?;
    let name = name.trim_end();
    let (attribute, field) = name.split_once('.').ok_or_else(malformed)?;
    let field = Field::named(attribute, field)?;
    Ok(Assignment { place, name: name.to_owned(), field, value: integer(value.trim())? })
}

/// An integer as C's strtoull reads it, and so ibsim: decimal, hex or octal, where -1 is the greatest.
fn integer(text: &str) -> Result<u64, String> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (digits, radix) = match unsigned.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (unsigned.as_str(), if unsigned.starts_with('0') { 8 } else { 10 }),
    };
    if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(radix)) {
        return Err(format!(
            "value '{text}' is not a valid integer; write it like 31, 0x1f or, in octal, 037"
        ));
    }
    let value = u64::from_str_radix(digits, radix)
        .map_err(|_| format!("value '{text}' is out of range [0,{}]", u64::MAX))?;
    Ok(if text.starts_with('-') { value.wrapping_neg() } else { value })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_means_the_same_however_it_was_saved_or_spaced() {
        let clean = parse(r#"PerformanceSet "sim0"[1] PortVLOpData.PortVLOpData3=16"#);
        assert!(
            matches!(&clean, Ok(Command::Set(set)) if set.value == 16 && set.field.file == "counters/port_vl_op_data_3")
        );
        assert_eq!(
            parse("\u{feff}\tperformanceSET  \"sim0\" [1]\tPortVLOpData.PortVLOpData3 = 0X10 \r\n"),
            clean
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for (line, culprit) in [
            ("Unplug \"sim0\"[1]", "Unplug"),
            ("LinkDown sim0[1]", "sim0[1]"),
            ("LinkUp \"sim0\"[300]", "300"),
            ("LinkUp \"sim0\"[1] now", "now"),
            ("Pause soon", "soon"),
            ("Rate \"sim0\"[1] PortCounters", "PortCounters"),
            ("Rate \"sim0\"[1] PortVLOpData.PortVLOpDaté=1", "PortVLOpDaté"),
            ("Rate \"sim0\"[1] PortCounters.PortXmitData=--1", "--1"),
        ] {
            assert!(parse(line).unwrap_err().contains(culprit), "{line}");
        }
    }
}
