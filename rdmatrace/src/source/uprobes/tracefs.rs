//! Groups of probes as tracefs events, which each process then opens: where uprobe_multi is lacking, and for `fork`.
//!
//! An event's definition outlives a killed tracer, though without any breakpoint. The next start removes it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr;
use std::rc::Rc;

use anyhow::Result;
use nix::errno::Errno;

use crate::source::bpf::perf::{open_event, set_program};
use crate::source::descriptor;
use crate::source::process::image::{Image, ImageId};

/// The start of our events' group, which ends with the tracer's pid.
const GROUP: &str = "rdmatrace_";
const FSCONFIG_CMD_CREATE: u32 = 6;
const FS_CLOEXEC: u32 = 1;

struct Event {
    id: u64,
    /// The event opened for the tracer itself. While it is open, its program runs for every process that opens it.
    own_link: Option<OwnedFd>,
}

/// The events that this tracer has defined.
pub struct Events {
    /// A mount of tracefs that is attached nowhere, so that it need not be mounted and nothing is left mounted.
    mount: OwnedFd,
    defined: HashMap<Vec<(ImageId, u64)>, Event>,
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

    /// The id of an event that runs `program` at `places`. It is defined if it is new.
    pub fn define(&mut self, program: BorrowedFd, places: &[(&Rc<Image>, u64)]) -> Result<u64> {
        let key = places.iter().map(|(image, offset)| (image.id, *offset)).collect();
        if let Some(event) = self.defined.get(&key) {
            return Ok(event.id);
        }
        self.last_name += 1;
        let name = format!("{GROUP}{}/e{}", std::process::id(), self.last_name);
        let lines = places.iter().map(|(image, offset)| format!("p:{name} {}:{offset:#x}\n", image.path()));
        self.command(&lines.collect::<String>())?;
        let id = fs::read_to_string(self.path(&format!("events/{name}/id")))?.trim().parse()?;
        let own_link = open_event(id, std::process::id())?;
        set_program(&own_link, program)?;
        self.defined.insert(key, Event { id, own_link: Some(own_link) });
        Ok(id)
    }

    /// The links that were kept for their programs. They must be closed before this is dropped.
    pub fn take_links(&mut self) -> Vec<OwnedFd> {
        self.defined.values_mut().filter_map(|event| event.own_link.take()).collect()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let _ = self.remove_leftovers();
    }
}
