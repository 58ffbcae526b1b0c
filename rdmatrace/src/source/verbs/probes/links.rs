//! Attaches probes in groups, because each group, however large, takes the kernel tens of milliseconds to detach.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use rdmatrace_common::calls::Cookie;
use rdmatrace_common::functions::Function;

use super::programs::Programs;
use super::tracefs::Events;
use crate::source::bpf::sys;
use crate::source::verbs::process::image::{Image, ImageId};

/// One instruction to probe.
#[derive(Clone)]
pub struct Site {
    pub image: Rc<Image>,
    pub offset: u64,
    pub function: Function,
    pub cookie: u64,
    /// Whether it needs the program for entries.
    pub on_entry: bool,
}

impl Site {
    /// Whether it is in the function at `place`, on a guess.
    pub fn is_foreseen_in(&self, place: (ImageId, u64)) -> bool {
        let cookie = Cookie::from(self.cookie);
        cookie.slot != 0 && (self.image.id, self.offset - u64::from(cookie.offset)) == place
    }
}

/// Makes links, and closes them without making anyone wait.
#[derive(Default)]
pub struct Linker {
    /// Where the kernel lacks uprobe_multi.
    events: Option<Events>,
    closing: Vec<JoinHandle<()>>,
}

impl Linker {
    /// Probes `sites` in process `pid` for as long as the descriptors that it adds to `links` stay open.
    pub fn attach(
        &mut self,
        programs: &Programs,
        pid: u32,
        sites: &[Site],
        links: &mut Vec<OwnedFd>,
    ) -> Result<()> {
        // Returns go in first: an entry that is seen is then sure to be followed by its return.
        for on_return in [true, false] {
            let program = programs.programs[usize::from(on_return)].as_fd();
            let mut sites: Vec<&Site> = sites
                .iter()
                .filter(|site| if on_return { site.function.role.needs_return() } else { site.on_entry })
                .collect();
            sites.sort_by_key(|site| (site.image.id, site.function));
            if programs.settings.cookies != 0 {
                for sites in sites.chunk_by(|one, other| one.image.id == other.image.id) {
                    let (image, points) =
                        (&sites[0].image, sites.iter().map(|site| (site.offset, site.cookie)));
                    let link = sys::link_uprobes(
                        program,
                        &CString::new(image.path())?,
                        pid,
                        &points.collect::<Vec<_>>(),
                        on_return,
                    );
                    links.push(link.with_context(|| format!("cannot put uprobes on {}", image.name))?);
                }
            } else if !sites.is_empty() {
                let events = match &mut self.events {
                    Some(events) => events,
                    none => none.insert(Events::open().context("cannot open tracefs")?),
                };
                links.extend(
                    events.attach(program, pid, &sites, on_return).context("cannot add a uprobe event")?,
                );
            }
        }
        Ok(())
    }

    /// Closes `links` in the background, all at once so that their waits overlap.
    pub fn close(&mut self, links: Vec<OwnedFd>) {
        self.closing.retain(|closing| !closing.is_finished());
        // If there is no thread to be had, the link is closed here.
        self.closing
            .extend(links.into_iter().filter_map(|link| thread::Builder::new().spawn(|| drop(link)).ok()));
    }

    /// Waits until those are closed.
    pub fn settle(&mut self) {
        self.closing.drain(..).for_each(|closing| drop(closing.join()));
    }
}

impl Drop for Linker {
    fn drop(&mut self) {
        let links = self.events.as_mut().map(Events::take_links).unwrap_or_default();
        self.close(links);
        self.settle();
    }
}
