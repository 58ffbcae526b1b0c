//! Each way of installing gives a tracer that works outside the checkout. xtask makes the packages beforehand.

use std::path::Path;
use std::time::Duration;

use rdmatrace_tests::{Cmd, ENGINES, Suite, Test, assert_counters, cmd, on};

/// Commands that unpack a package from $TARGET, so that the working folder has `usr/bin`.
const PACKAGES: [(&str, &str); 3] = [
    ("deb", r#"dpkg-deb --extract "$TARGET"/dist/*.deb ."#),
    ("rpm", r#"rpm --dbpath $PWD/db -i --nodeps --badreloc --relocate /usr=$PWD/usr "$TARGET"/dist/*.rpm"#),
    ("tarball", r#"mkdir usr; tar -xf "$TARGET"/dist/*.tar.gz -C usr --strip-components 1"#),
];

pub fn register(suite: &mut Suite) {
    let limit = Duration::from_secs(300);
    for (name, script) in PACKAGES {
        suite.test(&format!("from_the_{name}"), on::CARD, move |t| from_package(t, script)).long(limit);
    }
    suite.test("from_git", on::CARD, from_git).long(limit);
}

fn shell(t: &Test, script: &str) -> String {
    let prelude = format!(r#"set -e; TARGET="$(dirname "$(command -v e2e)")/.."; cd {}"#, t.path(""));
    t.run(&Cmd::shell(&format!("{prelude}; {script}"))).success().stdout
}

fn from_package(t: &Test, script: &str) {
    shell(t, script);
    assert_traces(t);
    let headers = shell(t, "readelf --program-headers --dynamic usr/bin/rdmatrace");
    assert!(
        !headers.contains("INTERP") && !headers.contains("NEEDED"),
        "the tracer is not static: {headers}"
    );
    for (page, option) in
        [("rdmatrace", "--pid"), ("rdmatrace-stat", "--relative"), ("rdmatrace-gen", "--fault")]
    {
        let text = shell(t, &format!("zcat usr/share/man/man1/{page}.1.gz")).replace('\\', "");
        assert!(text.contains(option), "the page {page} lacks {option}");
    }
    let complete =
        "COMP_WORDS=(rdmatrace doc) COMP_CWORD=1; _rdmatrace rdmatrace doc rdmatrace; echo $COMPREPLY";
    assert_eq!(
        shell(t, &format!(". usr/share/bash-completion/completions/rdmatrace; {complete}")),
        "doctor\n"
    );
    assert!(Path::new(&t.path("usr/lib/systemd/system/rdmatrace.service")).exists());

    let as_caller = "SUDO_UID=65534 SUDO_GID=65534 usr/bin/rdmatrace stat -- sh -c 'echo user=$USER'";
    assert!(shell(t, as_caller).contains("user=nobody"));
}

fn from_git(t: &Test) {
    shell(t, r#"mkdir usr; cp -r "$TARGET"/from-git/bin usr"#);
    assert_traces(t);
}

/// The installed tracer finds the generator beside it, and counts its requests.
fn assert_traces(t: &Test) {
    let program = t.path("usr/bin/rdmatrace");
    for engine in ENGINES {
        let tracer = cmd!("{program} stat --engine {engine}").env("PATH", "/usr/bin:/bin");
        let report = t.launch(tracer, &cmd!("{program} gen --ops write --size 64 --count 1000")).finish();
        report.assert_complete();
        let expected = [("post_write", 1000), ("post_write_bytes", 64_000)];
        assert_counters("the IA", &report.only_ia()["totals"], &expected);
    }
}
