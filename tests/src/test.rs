//! What one running test has: a folder, a deadline, ports, and its processes.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::{Place, Streams};

/// The context of one test. Its folder, and every process that it started, go when it ends.
pub struct Test {
    pub place: Place,
    dir: PathBuf,
    deadline: Instant,
    names_used: Cell<u32>,
    pub(crate) ports_used: RefCell<HashSet<u16>>,
    /// Each command, and the files that it writes to.
    pub(crate) started: RefCell<Vec<(String, Streams)>>,
}

impl Test {
    /// Runs `body`. If it panics, prints the end of every program's output, and gives `None`.
    pub fn conduct<T>(place: Place, limit: Duration, body: impl FnOnce(&Self) -> T) -> Option<T> {
        // Orphans become our children, so that `end_descendants` finds them.
        prctl::set_child_subreaper(true).expect("any process may be a subreaper");
        let dir = nix::unistd::mkdtemp("/tmp/rdmatrace-test-XXXXXX").expect("/tmp is writable");
        // Some tests run programs as another user.
        fs::set_permissions(&dir, PermissionsExt::from_mode(0o777)).expect("the folder is ours");
        let (names_used, ports_used, started) = Default::default();
        let test = Self { place, dir, deadline: Instant::now() + limit, names_used, ports_used, started };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&test))).ok();
        end_descendants();
        if outcome.is_none() {
            test.started.borrow().iter().for_each(|(command, streams)| streams.print_ending(command));
        }
        fs::remove_dir_all(&test.dir).expect("the folder is ours");
        outcome
    }

    /// `name` in the test's own folder. The path holds no space, so `cmd!` can take it.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir.display())
    }

    /// A path in the test's folder that no other call gives.
    pub fn fresh_path(&self, name: &str) -> String {
        self.path(&format!("{}-{name}", self.names_used.replace(self.names_used.get() + 1)))
    }

    /// A file in the checkout.
    pub fn repository_path(&self, name: &str) -> PathBuf {
        Path::new(&from_xtask("RDMATRACE_WORKSPACE")).join(name)
    }

    /// The environment with rdma-core 65 and UCX, which has `bin` and `lib` folders.
    pub fn rdma_core_65(&self) -> String {
        from_xtask("RDMATRACE_RDMA_CORE_65")
    }

    /// The name of the RDMA device here.
    pub fn device(&self) -> &'static str {
        match self.place {
            Place::Host => panic!("the plain host has no RDMA device"),
            Place::Card => "mlx5_0",
            Place::Linux6_1 | Place::Linux6_12 => "rxe0",
        }
    }

    /// Asks `probe` until it gives a value. At the test's deadline, fails with "waiting for `what`".
    #[track_caller]
    pub fn wait_for_value<T>(&self, what: impl Display, mut probe: impl FnMut() -> Option<T>) -> T {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(value) = probe() {
                return value;
            }
            assert!(Instant::now() < self.deadline, "ran out of time waiting for {what}");
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(25));
        }
    }

    /// Waits until `condition` holds.
    #[track_caller]
    pub fn wait_for(&self, what: impl Display, mut condition: impl FnMut() -> bool) {
        self.wait_for_value(what, || condition().then_some(()));
    }
}

fn from_xtask(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run this through `cargo xtask`"))
}

/// Kills our children by their ids, then the orphans that this leaves us, and so on.
fn end_descendants() {
    let own_pid = std::process::id().to_string();
    let as_child = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        (stat.rsplit_once(") ")?.1.split(' ').nth(1)? == own_pid).then(|| Pid::from_raw(pid))
    };
    loop {
        let children: Vec<Pid> =
            fs::read_dir("/proc").expect("/proc").flatten().filter_map(as_child).collect();
        if children.is_empty() {
            return;
        }
        // All before any is awaited: a ptracer keeps its tracee's death from us.
        children.iter().for_each(|&child| kill(child, Signal::SIGKILL).expect("the child is not yet reaped"));
        children.iter().for_each(|&child| _ = waitpid(child, None));
    }
}
