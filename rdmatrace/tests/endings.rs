//! How a command ends: on a signal, on a bad option, and when nobody reads it. No device or privilege is needed.

use std::fs;
use std::process::{Command, Output};

use tempfile::{TempDir, tempdir};

/// Runs `script` in a new folder, where `$0` is the tracer.
fn bash(script: &str) -> (TempDir, Output) {
    let (folder, mut command) = (tempdir().unwrap(), Command::new("timeout"));
    command.args(["120", "env", "--default-signal", "bash", "-c", script, env!("CARGO_BIN_EXE_rdmatrace")]);
    let output = command.current_dir(&folder).output().unwrap();
    (folder, output)
}

const UNTIL_READY: &str = "until [ -e ready ]; do sleep 0.01; done";

#[test]
fn a_hangup_ends_a_recording_in_order() {
    let (folder, output) =
        bash(&format!(r#""$0" record -o run --ready-file ready & {UNTIL_READY}; kill -HUP $!; wait $!"#));
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    let recording = fs::read_to_string(folder.path().join("run")).unwrap();
    assert!(recording.lines().last().unwrap().contains(r#""last":true"#));
}

#[test]
fn under_nohup_the_tracer_and_its_command_ignore_a_hangup() {
    let (_, output) =
        bash(r#"nohup "$0" stat --engine passive -- sh -c 'kill -HUP $PPID $$; sleep 0.5; exit 7'"#);
    assert_eq!(output.status.code(), Some(7), "{output:?}");
}

#[test]
fn a_bad_ready_file_is_refused_before_the_command_is_launched() {
    for path in ["missing/ready", "."] {
        // The pipe stays open until a launched command has ended.
        let (folder, output) =
            bash(&format!(r#""$0" stat --engine passive --ready-file {path} -- touch ran"#));
        assert!(String::from_utf8_lossy(&output.stderr).contains("give --ready-file a path"), "{output:?}");
        assert_eq!((output.status.code(), folder.path().join("ran").exists()), (Some(1), false));
    }
}

#[test]
fn a_finding_fails_a_report_that_nobody_reads() {
    let recording = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings/v1/run.jsonl.zst");
    let mut report = Command::new(env!("CARGO_BIN_EXE_rdmatrace"));
    let (_, unread) = std::io::pipe().unwrap();
    let status = report.args(["report", "--fail-on", "error", recording]).stdout(unread).status().unwrap();
    assert_eq!(status.code(), Some(3));
}
