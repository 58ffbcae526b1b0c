//! Which functions are probed in one process.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rdmatrace_common::calls::{Cookie, Point};
use rdmatrace_common::functions::{Function, Role};

use super::links::{Linker, Site};
use super::programs::Programs;
use crate::source::draft::monotonic_ns;
use crate::source::verbs::process::image::{Image, ImageId, Images};
use crate::source::verbs::process::memory::Memory;
use crate::source::verbs::process::{foresight, placement};

/// Code longer than this is a whole program with its provider built in, and too slow to look through.
const MAX_PROVIDER_BYTES: u64 = 4 << 20;

/// A function, by its file and its offset there.
pub type Place = (ImageId, u64);

/// The probes of one process. They are on files, so they also work once it maps those again, as after an exec.
#[derive(Default)]
pub struct Hooks {
    /// What each wanted function is, and since when it is probed. A stub needs no probe, so that is "always".
    functions: HashMap<Place, (Function, Option<u64>)>,
    /// The sites, in the groups that they went in as.
    groups: Vec<Vec<Site>>,
    pending: Vec<Site>,
    pub links: Vec<OwnedFd>,
}

impl Hooks {
    /// The hooks for a child that has forked from the process with these.
    pub fn for_child(&self, programs: &Programs, linker: &mut Linker, pid: u32) -> Result<Self> {
        let mut child =
            Self { functions: self.functions.clone(), groups: self.groups.clone(), ..Self::default() };
        self.groups.iter().try_for_each(|sites| linker.attach(programs, pid, sites, &mut child.links))?;
        Ok(child)
    }

    /// Whether a function with `role` is probed.
    pub fn has(&self, role: Role) -> bool {
        self.functions.values().any(|(function, _)| function.role == role)
    }

    /// Whether a probe was asked for that is not in yet.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Since when the function at `place` is probed; the end of time if it is not.
    pub fn since_ns(&self, place: Place) -> u64 {
        self.functions.get(&place).and_then(|(_, since_ns)| *since_ns).unwrap_or(u64::MAX)
    }

    /// Asks for probes on the functions that `image` defines by name.
    pub fn want_exports(&mut self, image: &Rc<Image>) -> Result<()> {
        image.exports.iter().try_for_each(|(range, function)| self.want(image, range, *function, 0))
    }

    /// Asks for a probe on the function that `address` points to.
    pub fn want_pointer(
        &mut self,
        images: &mut Images,
        memory: &Memory,
        address: u64,
        function: Function,
    ) -> Result<Place> {
        let map = memory.code_at(address).context("its pointer is not into a file's code")?;
        let (image, offset) = (images.of(memory, map)?, address - map.address.0 + map.offset);
        if !self.functions.contains_key(&(image.id, offset)) {
            self.want_exports(&image)?;
        }
        let range = image
            .function_at(offset)
            .with_context(|| format!("no function starts at {offset:#x} in {}", image.name))?;
        self.want(&image, &range, function, 0)?;
        Ok((image.id, offset))
    }

    /// Asks for probes on the functions that the provider whose code is at `address` seems to give its QPs.
    pub fn want_foreseen(&mut self, images: &mut Images, memory: &Memory, address: u64) -> Result<()> {
        let Some(map) =
            memory.code_at(address).filter(|map| map.address.1 - map.address.0 < MAX_PROVIDER_BYTES)
        else {
            return Ok(());
        };
        let (image, load_address) = (images.of(memory, map)?, map.address.0.wrapping_sub(map.offset));
        let function_at = |address: u64| image.function_at(address.wrapping_sub(load_address));
        let stores = image.functions().iter().filter_map(|range| {
            let mut stores = foresight::stores(
                &image.code(range).ok()?,
                load_address.wrapping_add(range.start),
                |address| memory.read(address),
            );
            stores.retain(|(_, address)| function_at(*address).is_some());
            Some(stores)
        });
        for (address, slot, function) in foresight::qp_functions(stores) {
            if let Some(range) =
                function_at(address).filter(|range| !self.functions.contains_key(&(image.id, range.start)))
            {
                self.want(&image, &range, function, slot as u16)?;
            }
        }
        Ok(())
    }

    /// A function that is only foreseen has the offset of its pointer in a QP as `slot`; any other has zero.
    fn want(&mut self, image: &Rc<Image>, range: &Range<u64>, function: Function, slot: u16) -> Result<()> {
        let place = (image.id, range.start);
        match self.functions.get(&place) {
            // Stand-ins for unsupported calls may share their code.
            Some((known, since_ns))
                if *known == function || *since_ns == Some(0) || known.role >= Role::Open =>
            {
                return Ok(());
            }
            // A probe that was foreseen wrongly never counts, so the right one can go in beside it.
            Some(_)
                if self
                    .groups
                    .iter()
                    .flatten()
                    .chain(&self.pending)
                    .any(|site| site.is_foreseen_in(place)) => {}
            Some((known, _)) => bail!("it shares its code in {} with {:?}", image.name, known.role),
            None => {}
        }
        let code = image.code(range)?;
        let is_stub = placement::is_stub(&code) && function.role != Role::ReadField;
        self.functions.insert(place, (function, is_stub.then_some(0)));
        let entry = (!is_stub).then(|| (placement::entry(&code, function.role.arguments()), function));
        let exits = if function.role == Role::Wait { placement::exits(&code) } else { Vec::new() };
        for (placed, function) in
            entry.into_iter().chain(exits.into_iter().map(|exit| (exit, Role::Woken.with(0))))
        {
            let cookie = Cookie {
                code: function.code(),
                stepped: (!placed.emulated).into(),
                slot,
                offset: placed.offset as u16,
            }
            .into();
            let (offset, how) =
                (range.start + placed.offset, if placed.emulated { "emulated" } else { "stepped" });
            let when = if function.role.needs_return() { "entry+return" } else { "entry" };
            log::debug!("probe at {offset:#x} in {}: {:?} {when} {how}", image.name, function.role);
            self.pending.push(Site { image: Rc::clone(image), offset, function, cookie, on_entry: true });
        }
        Ok(())
    }

    /// Puts in the probes that were asked for, and tells whether there were any.
    pub fn commit(
        &mut self,
        programs: &Programs,
        linker: &mut Linker,
        images: &mut Images,
        memory: &Memory,
    ) -> Result<bool> {
        if self.pending.is_empty() {
            return Ok(false);
        }
        let mut group = std::mem::take(&mut self.pending);
        // Without cookies, two probes on one instruction would both count as the later.
        for index in (0..group.len()).filter(|_| programs.settings.cookies == 0) {
            let is_twin =
                |site: &Site| (site.image.id, site.offset) == (group[index].image.id, group[index].offset);
            group[index].on_entry = !self.groups.iter().flatten().chain(&group[..index]).any(is_twin);
        }
        self.groups.push(group);
        self.list_addresses(programs, images, memory)?;
        linker.attach(programs, memory.pid, &self.groups[self.groups.len() - 1], &mut self.links)?;
        let now_ns = monotonic_ns();
        self.functions.values_mut().for_each(|(_, since_ns)| *since_ns = since_ns.or(Some(now_ns)));
        Ok(true)
    }

    /// Tells the programs which function is at which address, where their probes carry no cookie.
    pub fn list_addresses(&self, programs: &Programs, images: &mut Images, memory: &Memory) -> Result<()> {
        if programs.settings.cookies != 0 {
            return Ok(());
        }
        let sites = || self.groups.iter().flatten();
        for map in memory.code().filter(|map| sites().any(|site| site.image.inode == map.inode)) {
            let (id, len) = (images.of(memory, map)?.id, map.address.1 - map.address.0);
            for site in sites()
                .filter(|site| site.image.id == id && (map.offset..map.offset + len).contains(&site.offset))
            {
                let point = Point { pid: memory.pid.into(), value: map.address.0 + site.offset - map.offset };
                programs.points.insert(point, site.cookie, true)?;
            }
        }
        Ok(())
    }
}
