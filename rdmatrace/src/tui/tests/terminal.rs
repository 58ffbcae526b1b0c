//! A panic gives the terminal back before it is reported.

use std::fs::File;
use std::io::Read;
use std::process::Command;
use std::{env, thread};

use nix::pty::{Winsize, openpty};
use nix::sys::termios::tcgetattr;

use crate::tui::{Dashboard, Options};

/// Set for the copy of this test that runs on the terminal.
const ON_TERMINAL: &str = "RDMATRACE_TEST_ON_TERMINAL";

#[test]
fn a_panic_is_reported_on_a_restored_terminal() {
    if env::var_os(ON_TERMINAL).is_some() {
        let _dashboard = Dashboard::open(Options::default()).unwrap();
        panic!("the feed broke");
    }
    let ends = openpty(&Winsize { ws_row: 4, ws_col: 20, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let modes = tcgetattr(&ends.slave).unwrap();
    let device = || ends.slave.try_clone().unwrap();
    let status = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .envs([(ON_TERMINAL, "1"), ("RUST_BACKTRACE", "0"), ("TERM", "xterm")])
        .stdin(device())
        .stdout(device())
        .stderr(device())
        .status();
    assert!(!status.unwrap().success() && tcgetattr(&ends.slave).unwrap() == modes);

    let (mut screen, mut transcript) = (File::from(ends.master), String::new());
    while !transcript.contains("test result") {
        let mut bytes = [0; 4096];
        let length = screen.read(&mut bytes).unwrap();
        transcript += &String::from_utf8_lossy(&bytes[..length]);
    }
    let (_, after_leaving) = transcript.split_once("\x1b[?1049l").unwrap();
    assert!(after_leaving.contains("the feed broke\r\n"), "{transcript:?}");
}
