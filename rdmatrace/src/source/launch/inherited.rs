//! What this process was given at its start, and a launched command is to get in turn.

use std::sync::OnceLock;
use std::{array, fs, io, ptr};

use nix::sys::signal::SigSet;
use nix::sys::stat::{self, Mode};
use nix::unistd::{self, Gid, Uid};

/// The number of resource limits.
const LIMITS: usize = libc::RLIMIT_RTTIME as usize + 1;

/// The soft and the hard value of each resource limit.
pub type Limits = [[libc::rlim_t; 2]; LIMITS];

/// See the module.
#[derive(Clone)]
pub struct Inherited {
    /// A bit for each ignored signal, from the lowest for signal 1.
    ignored: u64,
    blocked: SigSet,
    /// Of standard input, output and error.
    pub closed_streams: [bool; 3],
    pub limits: Limits,
    /// Set under sudo, as is `user`.
    pub umask: Option<Mode>,
    pub user: Option<(Uid, Gid, Vec<Gid>)>,
}

static AT_START: OnceLock<Inherited> = OnceLock::new();

/// Rust's runtime ignores SIGPIPE and opens closed streams before `main`, so this runs even earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn remember() {
        Inherited::at_start();
    }
    remember
};

/// The limits of process `pid`. Unlike `prlimit`, /proc tells them without a capability.
pub fn limits_of(pid: i32) -> Option<Limits> {
    /// The width of the column of names. The rows are in the order of the limits' numbers.
    const NAME_BYTES: usize = 26;
    let row = |line: &str| {
        let mut values = line
            .get(NAME_BYTES..)?
            .split_whitespace()
            .map(|word| word.parse().unwrap_or(libc::RLIM_INFINITY));
        Some([values.next()?, values.next()?])
    };
    let text = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    text.lines().skip(1).take(LIMITS).map(row).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Sets what `signal` does, if `new` is given, and tells what it did. glibc's own call refuses the two that it keeps.
fn disposition(signal: i32, new: Option<libc::sighandler_t>) -> libc::sighandler_t {
    // The kernel's `sigaction` is four words, with the handler first.
    let (new, mut old) = (new.map(|handler| [handler, 0, 0, 0]), [0; 4]);
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both are such, and the size is that of a mask.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, &raw mut old, size_of::<u64>()) };
    old[0]
}

/// Whether whoever started us had `signal` ignored, as nohup has SIGHUP.
pub fn was_ignored(signal: i32) -> bool {
    Inherited::at_start().ignored >> (signal - 1) & 1 == 1
}

impl Inherited {
    /// As it was before `main`.
    pub fn at_start() -> Self {
        AT_START.get_or_init(Self::now).clone()
    }

    fn now() -> Self {
        let is_ignored = |signal: &i32| disposition(*signal, None) == libc::SIG_IGN;
        let mut limits: Limits = [[0; 2]; LIMITS];
        for (resource, limit) in (0..).zip(&mut limits) {
            // SAFETY: a pair has the layout of an `rlimit`.
            unsafe { libc::getrlimit(resource, limit.as_mut_ptr().cast()) };
        }
        Self {
            ignored: (1..=libc::SIGRTMAX()).filter(is_ignored).map(|signal| 1 << (signal - 1)).sum(),
            blocked: SigSet::thread_get_mask().expect("a thread has a mask"),
            // SAFETY: the request takes no argument.
            closed_streams: array::from_fn(|fd| unsafe { libc::fcntl(fd as i32, libc::F_GETFD) } < 0),
            limits,
            umask: None,
            user: None,
        }
    }

    /// Gives it all to this process, which has just been forked to run the command.
    pub fn restore(&self) -> io::Result<()> {
        for signal in 1..=libc::SIGRTMAX() {
            disposition(
                signal,
                Some(if self.ignored >> (signal - 1) & 1 == 1 { libc::SIG_IGN } else { libc::SIG_DFL }),
            );
        }
        // SAFETY: the calls take integers, and pairs with the layout of an `rlimit`. Nothing uses a closed stream.
        unsafe {
            for (resource, limit) in (0..).zip(&self.limits) {
                libc::setrlimit(resource, limit.as_ptr().cast());
            }
            for (fd, _) in (0..).zip(self.closed_streams).filter(|(_, is_closed)| *is_closed) {
                libc::close(fd);
            }
        }
        self.umask.map(stat::umask);
        if let Some((uid, gid, groups)) = &self.user {
            unistd::setgroups(groups)?;
            unistd::setgid(*gid)?;
            unistd::setuid(*uid)?;
        }
        Ok(self.blocked.thread_set_mask()?)
    }
}
