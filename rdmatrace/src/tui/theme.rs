//! The styles. The colours are middle tones, which read on light and dark backgrounds, and never speak alone.

use ratatui::style::{Color, Style};

use crate::model::Severity;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().fg(Color::Indexed(244));
pub const ACCENT: Style = Style::new().fg(Color::Indexed(32));
pub const KEY: Style = ACCENT.bold();
pub const SELECTED: Style = ACCENT.reversed().bold();
pub const GOOD: Style = Style::new().fg(Color::Indexed(35));
pub const WARNING: Style = Style::new().fg(Color::Indexed(172));
pub const ERROR: Style = Style::new().fg(Color::Indexed(167));
/// What leaves, and what arrives.
pub const DIRECTIONS: [Style; 2] = [ACCENT, Style::new().fg(Color::Indexed(36))];

/// The sign and the style of a severity.
pub fn severity(severity: Severity) -> (&'static str, Style) {
    match severity {
        Severity::Info => ("i", ACCENT),
        Severity::Warning => ("!", WARNING),
        Severity::Error => ("✗", ERROR),
    }
}
