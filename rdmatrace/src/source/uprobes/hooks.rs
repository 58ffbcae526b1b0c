//! Which functions are probed in one process, and on which instructions.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rdmatrace_common::calls::Point;
use rdmatrace_common::cookie::{self, flag};
use rdmatrace_common::functions::{Function, Role};

use super::links::{Cookie, Linker, Site};
use super::programs::Programs;
use crate::source::arch::emulator::{Emulator, SCRATCH};
use crate::source::arch::{entry, exits};
use crate::source::clock::monotonic_ns;
use crate::source::process::image::{Image, ImageId};
use crate::source::process::predict_ops;
use crate::source::process::text::ProcessText;
use crate::source::process::thunks::original_of;

/// Code longer than this is a whole program with its provider built in, and too slow to look through.
const MAX_PROVIDER_BYTES: u64 = 4 << 20;

/// A function or an instruction, by its file and its offset there.
pub type Place = (ImageId, u64);

/// A function that is probed, or is to be.
#[derive(Clone, Copy)]
struct Hooked {
    function: Function,
    /// Since when; none until the next commit. A stub, or one that was shed, needs no probe, so for it that is zero.
    since_ns: Option<u64>,
    /// Whether that a QP would have it is only a guess.
    is_predicted: bool,
}

/// The probes that a process needs. They are on files, so they also work once it maps those again, as after an exec.
#[derive(Clone, Default)]
pub struct Plan {
    /// Whether threads may wait in these probes, and so need a second place to wait.
    holds: bool,
    /// Whether the data path is to have no probe.
    is_shed: bool,
    functions: HashMap<Place, Hooked>,
    sites: Vec<Site>,
    /// The instructions that have a site.
    taken: HashSet<Place>,
    /// The exported functions that end by jumping to the provider's.
    dispatchers: Vec<(Rc<Image>, u64, Function)>,
}

/// The probes of one process.
#[derive(Default)]
pub struct Hooks {
    pub plan: Plan,
    /// How many of the plan's sites are in.
    committed: usize,
    /// A time before the first of those went in.
    pub began_ns: u64,
    /// When the last did.
    pub changed_ns: u64,
    pub links: Vec<OwnedFd>,
    /// Those of the data path, where they are kept apart so that they can be shed.
    pub data_links: Vec<OwnedFd>,
}

fn is_of_data(role: Role) -> bool {
    (Role::PollCq..Role::Open).contains(&role)
}

fn is_on_data(site: &Site) -> bool {
    site.cookie.function().is_some_and(|function| is_of_data(function.role))
}

impl Hooks {
    /// None so far. If it `holds`, a thread may wait in them for the tracer.
    pub fn new(holds: bool) -> Self {
        Self::from_plan(Plan { holds, ..Plan::default() })
    }

    /// All of `plan`, which the next commit puts in.
    pub fn from_plan(plan: Plan) -> Self {
        Self { plan, ..Self::default() }
    }

    /// Whether [`Self::shed`] was called, here or in the process whose plan this is.
    pub fn is_shed(&self) -> bool {
        self.plan.is_shed
    }

    /// Wants no probe on the data path from now on, and gives the links of those that it has.
    pub fn shed(&mut self) -> Vec<OwnedFd> {
        let Plan { is_shed, sites, functions, .. } = &mut self.plan;
        *is_shed = true;
        self.committed -= sites[..self.committed].iter().filter(|site| is_on_data(site)).count();
        sites.retain(|site| !is_on_data(site));
        let of_data = functions.values_mut().filter(|hooked| is_of_data(hooked.function.role));
        of_data.for_each(|hooked| hooked.since_ns = Some(0));
        std::mem::take(&mut self.data_links)
    }

    /// All its links.
    pub fn into_links(self) -> Vec<OwnedFd> {
        self.links.into_iter().chain(self.data_links).collect()
    }

    /// Whether a function with `role` is probed.
    pub fn has(&self, role: Role) -> bool {
        self.plan.functions.values().any(|hooked| hooked.function.role == role)
    }

    /// Whether a probe was asked for that is not in yet.
    pub fn has_pending(&self) -> bool {
        self.committed < self.plan.sites.len()
    }

    /// Whether one of those is on a control call.
    pub fn has_pending_control(&self) -> bool {
        let is_control =
            |site: &Site| site.cookie.function().is_some_and(|function| function.role >= Role::Open);
        self.plan.sites[self.committed..].iter().any(is_control)
    }

    /// Since when ibv_open_device is probed; the end of time if it is not.
    pub fn open_since_ns(&self) -> u64 {
        let opens = self.plan.functions.values().filter(|hooked| hooked.function.role == Role::Open);
        opens.map(|hooked| hooked.since_ns.unwrap_or(u64::MAX)).max().unwrap_or(u64::MAX)
    }

    /// Since when the function at `place` is probed; the end of time if it is not.
    pub fn since_ns(&self, place: Place) -> u64 {
        self.plan.functions.get(&place).and_then(|hooked| hooked.since_ns).unwrap_or(u64::MAX)
    }

    /// Asks for probes on the functions that `image` defines by name.
    pub fn want_exports(&mut self, text: ProcessText, image: &Rc<Image>) -> Result<()> {
        image.exports.iter().try_for_each(|(range, function)| self.want(text, image, range, *function, 0))
    }

    /// Asks for the gate's probes, if `image` is a C library.
    pub fn want_gate(&mut self, text: ProcessText, image: &Rc<Image>) -> Result<()> {
        image.asprintf.iter().try_for_each(|range| self.want(text, image, range, Role::Gate.with(0), 0))
    }

    /// Asks for a probe on the function that `address` points to.
    pub fn want_pointer(&mut self, text: ProcessText, address: u64, function: Function) -> Result<Place> {
        let (image, range) = function_at(text, address)?;
        if !self.plan.functions.contains_key(&(image.id, range.start)) {
            self.want_exports(text, &image)?;
        }
        self.want(text, &image, &range, function, 0)?;
        Ok((image.id, range.start))
    }

    /// Asks for a tripwire on the function at `address`, unless a probe of `others` is on its first instruction.
    pub fn want_tripwire(&mut self, text: ProcessText, address: u64, others: &Self) -> Result<()> {
        let (image, range) = function_at(text, address)?;
        let place = (image.id, range.start);
        if !self.plan.taken.contains(&place) && !others.plan.taken.contains(&place) {
            let cookie =
                entry::tripwire(&image.code(&range)?).context("a call to it cannot be begun again")?;
            let code = Role::Tripwire.with(0).code();
            self.add(image, range.start, Cookie::Entry(cookie::Entry { code, ..cookie }));
        }
        Ok(())
    }

    /// Asks for probes on the exits of the functions to which the exported ones dispatch for `context`.
    pub fn want_dispatched(&mut self, text: ProcessText, context: u64) -> Result<()> {
        for (image, offset, function) in self.plan.dispatchers.clone() {
            let Some(address) = text.address_of(&image, offset) else { continue };
            // Every other verbs object starts with a pointer to its context.
            let mut emulator =
                Emulator::new(&text, address, &[if function.takes_context() { context } else { SCRATCH }]);
            emulator.store(SCRATCH, context, size_of::<u64>());
            match emulator.tail_call() {
                Some(target) => {
                    _ = self.want_exits(text, original_of(text.memory, target), function, flag::DISPATCHED)?
                }
                None => log::debug!(
                    "{:?} in {} dispatches to nothing for this provider",
                    function.role,
                    image.name
                ),
            }
        }
        Ok(())
    }

    /// Asks for probes on the functions that the provider whose code is at `address` seems to give its QPs.
    pub fn want_predicted(&mut self, text: ProcessText, address: u64) -> Result<()> {
        let memory = text.memory;
        let Some(map) =
            memory.code_at(address).filter(|map| map.address.1 - map.address.0 < MAX_PROVIDER_BYTES)
        else {
            return Ok(());
        };
        let (image, load_address) = (text.images.of(memory, map)?, map.address.0.wrapping_sub(map.offset));
        let function_at = |address: u64| image.function_at(address.wrapping_sub(load_address));
        let stores = image.functions().iter().filter_map(|range| {
            let start = load_address.wrapping_add(range.start);
            let mut stores =
                predict_ops::stores(&image.code(range).ok()?, start, |address| memory.read(address));
            stores.retain(|(_, address)| function_at(*address).is_some());
            Some(stores)
        });
        let predicted = predict_ops::qp_functions(stores);
        log::debug!("{} functions are predicted for the QPs of {}", predicted.len(), image.name);
        for (address, slot, function) in predicted {
            if let Some(range) = function_at(address)
                && !self.plan.functions.contains_key(&(image.id, range.start))
            {
                self.want(text, &image, &range, function, slot as u16)?;
            }
        }
        Ok(())
    }

    /// A function that is only predicted has the offset of its pointer in a QP as `slot`; any other has zero.
    fn want(
        &mut self,
        text: ProcessText,
        image: &Rc<Image>,
        range: &Range<u64>,
        function: Function,
        slot: u16,
    ) -> Result<()> {
        let place = (image.id, range.start);
        if let Some(known) = self.plan.functions.get(&place) {
            // Stand-ins for unsupported calls may share their code.
            if known.function == function || known.since_ns == Some(0) || known.function.role >= Role::Open {
                return Ok(());
            }
            // A probe that was predicted wrongly never counts, so the right one can go in beside it.
            if !known.is_predicted {
                bail!("it shares its code in {} with {:?}", image.name, known.function.role);
            }
        }
        let code = image.code(range)?;
        let is_stub = (entry::is_stub(&code) && function.role != Role::ReadField)
            || (self.plan.is_shed && is_of_data(function.role));
        self.plan
            .functions
            .insert(place, Hooked { function, since_ns: is_stub.then_some(0), is_predicted: slot != 0 });
        if is_stub {
            return Ok(());
        }
        let is_getter = function.role == Role::ReadField && entry::keeps_first_argument(&code);
        if function.role.needs_exit() {
            let address = text.address_of(image, range.start).context("its code is no longer mapped")?;
            let may_dispatch =
                self.want_exits(text, address, function, if is_getter { flag::NO_ENTRY } else { 0 })?;
            if may_dispatch && function.role >= Role::Open {
                self.plan.dispatchers.push((Rc::clone(image), range.start, function));
            }
        }
        if !is_getter {
            let entry = cookie::Entry {
                code: function.code(),
                slot,
                ..entry::place(&code, function.role.arguments())
            };
            self.add(Rc::clone(image), range.start + u64::from(entry.offset), Cookie::Entry(entry));
        }
        Ok(())
    }

    /// Asks for probes on the exits of the code at `address`, and tells whether it may have more, behind a pointer.
    fn want_exits(&mut self, text: ProcessText, address: u64, function: Function, flags: u8) -> Result<bool> {
        let (found, code) = (exits::find(&text, address), function.code());
        for exit in &found.sites {
            let (image, offset) = text.locate(exit.address)?;
            let mut cookie = cookie::Exit { code, flags: exit.cookie.flags | flags, ..exit.cookie };
            if self.plan.holds && function.pointers().is_some() && exit.ret != exit.address {
                cookie.flags |= flag::HAS_SECOND_HOLD;
                let (image, offset) = text.locate(exit.ret)?;
                let flags = flag::SECOND_HOLD | flag::STEPPED;
                let is_exit = found.sites.iter().any(|other| other.address == exit.ret);
                if !is_exit && !self.plan.taken.contains(&(image.id, offset)) {
                    self.add(image, offset, Cookie::Exit(cookie::Exit { code, flags, ..Default::default() }));
                }
            }
            if !self.plan.taken.contains(&(image.id, offset)) {
                self.add(image, offset, Cookie::Exit(cookie));
            }
        }
        Ok(found.may_dispatch)
    }

    fn add(&mut self, image: Rc<Image>, offset: u64, cookie: Cookie) {
        log::debug!("probe at {offset:#x} in {}: {cookie}", image.name);
        let is_repeated = !self.plan.taken.insert((image.id, offset));
        self.plan.sites.push(Site { image, offset, cookie, is_repeated });
    }

    /// Puts in the probes that were asked for, and tells whether there were any. Only if it `may_shed` can they be shed.
    pub fn commit(
        &mut self,
        programs: &Programs,
        linker: &mut Linker,
        text: ProcessText,
        may_shed: bool,
    ) -> Result<bool> {
        if !self.has_pending() {
            return Ok(false);
        }
        let first = std::mem::replace(&mut self.committed, self.plan.sites.len());
        let attached = (self.list_addresses(programs, text)).and_then(|()| {
            let (data, others): (Vec<Site>, Vec<Site>) =
                self.plan.sites[first..].iter().cloned().partition(|site| may_shed && is_on_data(site));
            linker.attach(programs, text.memory.pid, &others, &mut self.links)?;
            linker.attach(programs, text.memory.pid, &data, &mut self.data_links)
        });
        self.changed_ns = monotonic_ns();
        log::debug!("{} more probes in process {}: {attached:?}", self.committed - first, text.memory.pid);
        let since_ns = if attached.is_ok() { self.changed_ns } else { u64::MAX };
        for hooked in self.plan.functions.values_mut() {
            hooked.since_ns.get_or_insert(since_ns);
        }
        attached.map(|()| true)
    }

    /// Tells the programs which probe is at which address, where their probes carry no cookie.
    pub fn list_addresses(&self, programs: &Programs, text: ProcessText) -> Result<()> {
        if programs.settings.cookies != 0 {
            return Ok(());
        }
        let (memory, sites) = (text.memory, &self.plan.sites);
        for map in memory.code().filter(|map| sites.iter().any(|site| site.image.inode == map.inode)) {
            let id = text.images.of(memory, map)?.id;
            let offsets = map.offset..map.offset + (map.address.1 - map.address.0);
            for site in sites.iter().filter(|site| site.image.id == id && offsets.contains(&site.offset)) {
                let point = Point { pid: memory.pid.into(), value: map.address.0 + site.offset - map.offset };
                programs.points.insert(point, site.cookie.word(), true)?;
            }
        }
        Ok(())
    }
}

/// The function that starts at `address`, and its file.
fn function_at(text: ProcessText, address: u64) -> Result<(Rc<Image>, Range<u64>)> {
    let (image, offset) = text.locate(address)?;
    let range = image.function_at(offset);
    let range = range.with_context(|| format!("no function starts at {offset:#x} in {}", image.name))?;
    Ok((image, range))
}
