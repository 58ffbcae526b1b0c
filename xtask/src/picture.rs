//! `cargo xtask picture`: the dashboard's picture in the manual, from a real run.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use vt100::{Cell, Color, Screen};
use xshell::Shell;

use crate::compile::{self, GENERATOR, TRACER};
use crate::paths;
use crate::vm::{Job, Kernel};

const COLUMNS: u16 = 110;
const ROWS: u16 = 28;
/// The size of a cell and the margin, in pixels.
const CELL: (usize, usize) = (9, 19);
const MARGIN: usize = 14;
const BACKGROUND: &str = "#14171c";
const FOREGROUND: &str = "#d8dee6";

/// The guest's part: mixed traffic, and a peer that is lost meanwhile. `script` lends the dashboard a terminal.
///
/// The run ends just before a tick, so that the rates in its last frame are those of a nearly whole interval.
const SCRIPT: &str = r#"
traffic='rdmatrace-gen --qps 3 --rate 300 --size 64-64KiB --events --fault peer-lost --fault-after 20s'
TERM=xterm-256color NO_COLOR= script --quiet --log-out "$OUT/screen" \
    --command "stty cols $1 rows $2; rdmatrace --engine probe --interval 500ms --duration 36450ms -- $traffic" </dev/null >/dev/null
"#;

/// Runs the dashboard in the virtual machine, and draws its last frame.
pub fn make(sh: &Shell) -> Result<()> {
    compile::groups(sh, &[TRACER, GENERATOR])?;
    let out = sh.create_temp_dir()?;
    let command =
        ["bash", "-c", SCRIPT, "picture", &COLUMNS.to_string(), &ROWS.to_string()].map(String::from).into();
    Job {
        kernel: Kernel::V6_12,
        out: Some(out.path().into()),
        timeout: Some(600),
        no_terminal: true,
        command,
    }
    .run(sh)?;
    let transcript = sh.read_file(out.path().join("screen"))?;
    let (shown, after) = transcript.rsplit_once("\x1b[?1049l").context("the dashboard did not appear")?;
    let mut terminal = vt100::Parser::new(ROWS.try_into()?, COLUMNS.try_into()?, 0);
    terminal.process(shown.as_bytes());
    let text = terminal.screen().contents();
    ensure!(text.contains("peer-lost"), "the dashboard did not name the fault:\n{text}\n{after}");
    let path = paths::workspace().join("docs/dashboard.svg");
    sh.write_file(&path, svg(terminal.screen())?)?;
    eprintln!("xtask: wrote {}", path.display());
    Ok(())
}

/// The colour of a cell's text. The dashboard uses only the cube and the greys of xterm's palette.
fn ink(cell: &Cell) -> String {
    let levels = match cell.fgcolor() {
        Color::Idx(grey @ 232..) => [8 + 10 * (grey - 232); 3],
        Color::Idx(cube @ 16..) => {
            [36, 6, 1].map(|place| [0, 95, 135, 175, 215, 255][usize::from((cube - 16) / place % 6)])
        }
        _ => return FOREGROUND.to_owned(),
    };
    format!("#{:02x}{:02x}{:02x}", levels[0], levels[1], levels[2])
}

/// The top and the height, within its cell, of a character that is drawn as a bar. Fonts leave gaps between those.
fn bar(text: &str) -> Option<(usize, usize)> {
    let eighths = "▁▂▃▄▅▆▇█".chars().position(|block| text.starts_with(block));
    let height = eighths.map(|eighths| CELL.1 * (eighths + 1) / 8);
    height.map(|height| (CELL.1 - height, height)).or((text == "─").then_some((CELL.1 / 2, 1)))
}

fn svg(screen: &Screen) -> Result<String> {
    let (width, height) =
        (usize::from(COLUMNS) * CELL.0 + 2 * MARGIN, usize::from(ROWS) * CELL.1 + 2 * MARGIN);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         font-family='DejaVu Sans Mono,Menlo,Consolas,monospace' font-size='15'>\n\
         <rect width='{width}' height='{height}' rx='8' fill='{BACKGROUND}'/>\n"
    );
    let (mut shapes, mut words) = (String::new(), String::new());
    for row in 0..ROWS {
        let cells: Vec<(usize, &Cell)> =
            (0..COLUMNS).filter_map(|column| screen.cell(row, column)).enumerate().collect();
        let look = |cell: &Cell| {
            (ink(cell), cell.bold(), cell.inverse(), bar(cell.contents()), cell.contents().trim().is_empty())
        };
        for run in cells.chunk_by(|(_, left), (_, right)| look(left) == look(right)) {
            let (ink, bold, inverse, bar, blank) = look(run[0].1);
            let (x, y, width) =
                (MARGIN + run[0].0 * CELL.0, MARGIN + usize::from(row) * CELL.1, run.len() * CELL.0);
            if let Some((top, height)) = bar.or(inverse.then_some((0, CELL.1))) {
                writeln!(
                    shapes,
                    "<rect x='{x}' y='{}' width='{width}' height='{height}' fill='{ink}'/>",
                    y + top
                )?;
            }
            if bar.is_none() && !blank {
                let text: String = run.iter().map(|(_, cell)| cell.contents()).collect();
                let text = text.replace('&', "&amp;").replace('<', "&lt;");
                let (fill, weight) =
                    (if inverse { BACKGROUND } else { &ink }, if bold { " font-weight='bold'" } else { "" });
                writeln!(
                    words,
                    "<text x='{x}' y='{}' textLength='{width}' fill='{fill}'{weight}>{text}</text>",
                    y + 14
                )?;
            }
        }
    }
    writeln!(svg, "<g shape-rendering='crispEdges'>\n{shapes}</g>\n{words}</svg>")?;
    Ok(svg)
}
