//! Grouped probes for kernels without uprobe_multi: one tracefs event with many sites, opened once per process.
//!
//! An event's definition outlives a killed tracer, though without any breakpoint. The next start removes it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr;

use anyhow::Result;
use nix::errno::Errno;

use super::links::Site;
use crate::source::bpf::perf::{open_event, set_program};
use crate::source::descriptor;
use crate::source::verbs::process::image::ImageId;

/// The start of our events' group, which ends with the tracer's pid.
const GROUP: &str = "rdmatrace_";
const FSCONFIG_CMD_CREATE: u32 = 6;
const FS_CLOEXEC: u32 = 1;

struct Event {
    id: u64,
    /// The program runs for every process that has the event open, for as long as the link that set it is open.
    first: Option<OwnedFd>,
}

/// The events that this tracer has defined.
pub struct Events {
    /// A mount of tracefs that is attached nowhere, so that it need not be mounted and nothing is left mounted.
    mount: OwnedFd,
    defined: HashMap<(Vec<(ImageId, u64)>, bool), Event>,
    last_name: u32,
}

impl Events {
    /// Opens tracefs, and removes what killed tracers left there.
    pub fn open() -> Result<Self> {
        // SAFETY: the name is a C string, the command takes no key or value, and two of the calls return a descriptor.
        let mount = unsafe {
            let context =
                descriptor::returned(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), FS_CLOEXEC))?;
            let none = ptr::null::<u8>();
            Errno::result(libc::syscall(
                libc::SYS_fsconfig,
                context.as_raw_fd(),
                FSCONFIG_CMD_CREATE,
                none,
                none,
                0,
            ))?;
            descriptor::returned(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), FS_CLOEXEC, 0))?
        };
        let events = Self { mount, defined: HashMap::new(), last_name: 0 };
        events.remove_leftovers()?;
        Ok(events)
    }

    fn path(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.mount.as_raw_fd())
    }

    fn command(&self, lines: &str) -> io::Result<()> {
        File::options().append(true).open(self.path("uprobe_events"))?.write_all(lines.as_bytes())
    }

    /// Removes the events of this tracer and of those that are gone. The kernel refuses for one that is in use.
    fn remove_leftovers(&self) -> io::Result<()> {
        let listed = fs::read_to_string(self.path("uprobe_events"))?;
        let mut names: Vec<&str> = listed.lines().filter_map(|line| line.split([':', ' ']).nth(1)).collect();
        names.dedup();
        for name in names {
            if let Some((pid, _)) = name.strip_prefix(GROUP).and_then(|rest| rest.split_once('/'))
                && (pid.parse() == Ok(std::process::id()) || !Path::new("/proc").join(pid).exists())
            {
                let _ = self.command(&format!("-:{name}\n"));
            }
        }
        Ok(())
    }

    /// Runs `program` at `sites` in process `pid`, and returns the link unless it must outlive that process.
    pub fn attach(
        &mut self,
        program: BorrowedFd,
        pid: u32,
        sites: &[&Site],
        on_return: bool,
    ) -> Result<Option<OwnedFd>> {
        let key = (sites.iter().map(|site| (site.image.id, site.offset)).collect(), on_return);
        if let Some(event) = self.defined.get(&key) {
            return Ok(Some(open_event(event.id, pid)?));
        }
        self.last_name += 1;
        let (name, kind) =
            (format!("{GROUP}{}/e{}", std::process::id(), self.last_name), if on_return { 'r' } else { 'p' });
        self.command(
            &sites
                .iter()
                .map(|site| format!("{kind}:{name} {}:{:#x}\n", site.image.path(), site.offset))
                .collect::<String>(),
        )?;
        let id = fs::read_to_string(self.path(&format!("events/{name}/id")))?.trim().parse()?;
        let link = open_event(id, pid)?;
        set_program(&link, program)?;
        self.defined.insert(key, Event { id, first: Some(link) });
        Ok(None)
    }

    /// The links that were kept for their programs. They must be closed before this is dropped.
    pub fn take_links(&mut self) -> Vec<OwnedFd> {
        self.defined.values_mut().filter_map(|event| event.first.take()).collect()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let _ = self.remove_leftovers();
    }
}
