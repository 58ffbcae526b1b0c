//! Numbers and outside text, as people read them. An unknown value is a dash.

use std::time::{Duration, UNIX_EPOCH};

use crate::model::{Certainty, Known};

/// What stands for an unknown value.
pub const UNKNOWN: &str = "-";

/// `text` with everything that could steer a terminal written as an escape.
pub fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\'' | '"' | '\\' => plain.push(character),
            _ => plain.extend(character.escape_debug()),
        }
    }
    plain
}

/// `value` as `show` writes it, or a dash.
pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| UNKNOWN.to_owned(), show)
}

/// What is written before a number that is known so well.
pub fn mark(certainty: Certainty) -> &'static str {
    match certainty {
        Certainty::Exact => "",
        Certainty::AtLeast => "≥",
        Certainty::Estimated => "~",
    }
}

/// The number of `known` as `show` writes it, after its mark; or a dash.
pub fn marked(known: Known, show: impl FnOnce(u64) -> String) -> String {
    or_dash(known.best(), |value| mark(known.certainty).to_owned() + &show(value))
}

/// A count in full, after its mark; or a dash.
pub fn whole(known: impl Into<Known>) -> String {
    marked(known.into(), |value| value.to_string())
}

/// Three significant digits and the unit that fits, each unit being `step` times the one before.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let whole = value >= 99.95 || (unit == 0 && value.fract() == 0.0);
    let decimals = if whole { 0 } else { 1 + usize::from(value < 9.995) };
    format!("{value:.decimals$}{}", units[unit])
}

/// A count or a rate in at most five columns, such as 1.23M.
pub fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G", "T", "P", "E"])
}

/// An amount of memory or data, such as 4.00 KiB.
pub fn bytes(value: u64) -> String {
    scaled(value as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
}

/// A rate given in bytes per second, in bits as links are rated, such as 12.5 Gb/s.
pub fn bandwidth(bytes_per_s: f64) -> String {
    scaled(bytes_per_s * 8.0, 1000.0, &[" b/s", " kb/s", " Mb/s", " Gb/s", " Tb/s"])
}

/// A length of time, such as 1.50 µs.
pub fn duration(ns: u64) -> String {
    scaled(ns as f64, 1000.0, &[" ns", " µs", " ms", " s"])
}

/// A share of a whole, such as 12%.
pub fn percent(share: f64) -> String {
    let percent = share * 100.0;
    if percent > 0.0 && percent < 0.05 {
        return "<0.1%".to_owned();
    }
    format!("{percent:.*}%", usize::from(percent > 0.0 && percent < 9.95))
}

/// A moment or a long time in seconds, as a clock shows it: 1:05 or 2:01:05.
pub fn clock(seconds: f64) -> String {
    let whole = seconds as u64;
    match whole / 3600 {
        0 => format!("{}:{:02}", whole / 60, whole % 60),
        hours => format!("{hours}:{:02}:{:02}", whole / 60 % 60, whole % 60),
    }
}

/// A moment to the millisecond, such as 1:05.250.
pub fn moment(ns: u64) -> String {
    format!("{}.{:03}", clock((ns / 1_000_000_000) as f64), ns / 1_000_000 % 1000)
}

/// A moment since 1970 as a date and time in UTC, to the second.
pub fn utc(unix_ns: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(unix_ns)).to_string()
}

/// The columns that `text` takes on a terminal.
pub fn width(text: &str) -> usize {
    unicode_width::UnicodeWidthStr::width(text)
}

/// `items` joined by `gap` into lines of at most `limit` columns. An item is never split.
pub fn fill<T: AsRef<str>>(items: impl IntoIterator<Item = T>, gap: &str, limit: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        let item = item.as_ref();
        match lines.last_mut() {
            Some(line) if width(line) + gap.len() + width(item) <= limit => line.extend([gap, item]),
            _ => lines.push(item.to_owned()),
        }
    }
    lines
}

/// Outside or our own prose, made plain and wrapped at `limit` columns.
pub fn wrap(text: &str, limit: usize) -> Vec<String> {
    fill(plain(text).split(' '), " ", limit)
}

/// A length of time with a unit, or in bare seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    const LONGEST_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| *time <= LONGEST_TIME)
        .ok_or_else(|| "expected a time of at most 10 years, such as 500ms, 2m or 1.5 (seconds)".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_three_digits() {
        assert_eq!(
            [0.0, 7.0, 0.5, 999.0, 999.7, 12_345.0].map(count),
            ["0", "7", "0.50", "999", "1.00k", "12.3k"]
        );
        assert_eq!([64, 4096, 1 << 30].map(bytes), ["64 B", "4.00 KiB", "1.00 GiB"]);
        assert_eq!(bandwidth(12.5e9), "100 Gb/s");
        assert_eq!([900, 1500, 3_600_000_000_000].map(duration), ["900 ns", "1.50 µs", "3600 s"]);
    }

    #[test]
    fn outside_text_cannot_steer_a_terminal() {
        assert_eq!(plain("a\x1b[2J\n\u{9b}\u{202e}é \"q\""), "a\\u{1b}[2J\\n\\u{9b}\\u{202e}é \"q\"");
    }
}
