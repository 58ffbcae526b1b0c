//! Attaches probes in groups, because each group, however large, takes the kernel tens of milliseconds to detach.

use std::ffi::CString;
use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use rdmatrace_common::cookie::{self, flag};
use rdmatrace_common::functions::Function;

use super::programs::Programs;
use super::tracefs::Events;
use crate::source::bpf::{perf, sys};
use crate::source::process::image::Image;

/// Which program a probe runs, and what that is told.
#[derive(Clone, Copy)]
pub enum Cookie {
    Entry(cookie::Entry),
    Exit(cookie::Exit),
}

impl Cookie {
    /// As the program gets it.
    pub fn word(self) -> u64 {
        match self {
            Self::Entry(entry) => zerocopy::transmute!(entry),
            Self::Exit(exit) => zerocopy::transmute!(exit),
        }
    }

    /// The function that the probe was placed for.
    pub fn function(self) -> Option<Function> {
        match self {
            Self::Entry(cookie::Entry { code, .. }) | Self::Exit(cookie::Exit { code, .. }) => {
                Function::from_code(code)
            }
        }
    }

    fn has(self, flag: u8) -> bool {
        match self {
            Self::Entry(cookie::Entry { flags, .. }) | Self::Exit(cookie::Exit { flags, .. }) => {
                flags & flag != 0
            }
        }
    }
}

impl fmt::Display for Cookie {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kind = if matches!(self, Self::Entry(_)) { "entry" } else { "exit" };
        let how = if self.has(flag::STEPPED) { "stepped" } else { "emulated" };
        write!(formatter, "{:?} {kind} {how}", self.function().ok_or(fmt::Error)?.role)
    }
}

/// One instruction to probe.
#[derive(Clone)]
pub struct Site {
    pub image: Rc<Image>,
    pub offset: u64,
    pub cookie: Cookie,
    /// Whether an earlier site is on the same instruction. Without cookies, this one only takes its place.
    pub is_repeated: bool,
}

/// Makes links, and closes them without making anyone wait.
#[derive(Default)]
pub struct Linker {
    /// Opened when first needed.
    events: Option<Events>,
    closing: Vec<JoinHandle<()>>,
}

impl Linker {
    fn events(&mut self) -> Result<&mut Events> {
        Ok(match &mut self.events {
            Some(events) => events,
            none => none.insert(Events::open().context("cannot open tracefs")?),
        })
    }

    /// Probes `sites` in process `pid` for as long as the descriptors that it adds to `links` stay open.
    pub fn attach(
        &mut self,
        programs: &Programs,
        pid: u32,
        sites: &[Site],
        links: &mut Vec<OwnedFd>,
    ) -> Result<()> {
        let (exits, entries): (Vec<&Site>, _) =
            sites.iter().partition(|site| matches!(site.cookie, Cookie::Exit(_)));
        let uprobes = programs.uprobes.as_ref().context("the probes' programs are not loaded")?;
        // Exits go in first, so that an entry which is seen is sure to be followed by its exit.
        for (program, mut sites) in [(uprobes.exit.as_fd(), exits), (uprobes.entry.as_fd(), entries)] {
            // A thread that waits in a probe makes way for us by going on to its second hold, so those come first.
            sites.sort_by_key(|site| {
                (site.image.id, !site.cookie.has(flag::SECOND_HOLD), site.cookie.function())
            });
            if programs.settings.cookies != 0 {
                for sites in sites.chunk_by(|one, other| one.image.id == other.image.id) {
                    let points: Vec<(u64, u64)> =
                        sites.iter().map(|site| (site.offset, site.cookie.word())).collect();
                    let link =
                        sys::link_uprobes(program, &CString::new(sites[0].image.path())?, pid, &points);
                    links.push(
                        link.with_context(|| format!("cannot put uprobes on {}", sites[0].image.name))?,
                    );
                }
                continue;
            }
            let places = sites.iter().filter(|site| !site.is_repeated).map(|site| (&site.image, site.offset));
            if let places @ [_, ..] = &places.collect::<Vec<_>>()[..] {
                let event = self.events()?.define(program, places).context("cannot add a uprobe event")?;
                links.push(perf::open_event(event, pid)?);
            }
        }
        Ok(())
    }

    /// The id of a tracefs event that runs `program` at `offsets` in `libc`.
    ///
    /// Only such an event, which a thread hands down, runs a program in processes that we do not know yet.
    pub fn inheritable(&mut self, program: &OwnedFd, libc: &Rc<Image>, offsets: &[u64]) -> Result<u64> {
        let places: Vec<(&Rc<Image>, u64)> = offsets.iter().map(|offset| (libc, *offset)).collect();
        self.events()?.define(program.as_fd(), &places)
    }

    /// Whether some link is still being closed.
    pub fn is_closing(&self) -> bool {
        self.closing.iter().any(|closing| !closing.is_finished())
    }

    /// Closes `links` in the background, all at once so that their waits overlap.
    pub fn close(&mut self, links: Vec<OwnedFd>) {
        self.closing.retain(|closing| !closing.is_finished());
        // If there is no thread to be had, the link is closed here.
        self.closing
            .extend(links.into_iter().filter_map(|link| thread::Builder::new().spawn(|| drop(link)).ok()));
    }

    /// Waits until those are closed.
    pub fn await_closed(&mut self) {
        self.closing.drain(..).for_each(|closing| drop(closing.join()));
    }
}

impl Drop for Linker {
    fn drop(&mut self) {
        let links = self.events.as_mut().map(Events::take_links).unwrap_or_default();
        self.close(links);
        self.await_closed();
    }
}
