//! Asks the kernel what each device holds, and works out whose it is.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::Path;
use std::{fs, io};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_RDMA;

use super::wire::attribute::*;
use super::wire::{self, Attributes, Kind};
use procfs::process::Status;

use crate::model::{IaCounter, IaValues, QpState, QpType};
use crate::source::process::memory::proc_file;
use crate::source::sysfs::DEVICES;

/// The kernel fills a dump's datagrams up to this size.
const DATAGRAM_BYTES: usize = 32_768;

/// Who made an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    Process(u32),
    /// A module, by name.
    Kernel(String),
}

/// A queue pair, as the kernel knows it.
#[derive(Clone, Debug, Default)]
pub struct Qp {
    /// None if every thread that could tell has exited, or is hidden from us.
    pub owner: Option<Owner>,
    pub qp_num: u32,
    pub port: Option<u8>,
    pub kind: QpType,
    pub state: QpState,
    /// The kernel's number for its protection domain.
    pub pd: Option<u32>,
    pub peer_qp_num: Option<u32>,
    pub send_psn: Option<u32>,
    pub receive_psn: Option<u32>,
    /// Its own address and its peer's, if rdma_cm connected it.
    pub addresses: Option<Box<[SocketAddr; 2]>>,
}

/// What one device holds.
#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    pub qps: Vec<Qp>,
    /// Whether the QPs came in one message. Between two, the kernel skips a QP for each that was destroyed.
    pub is_whole: bool,
    /// Whether its driver is known to report the present PSNs, rather than zero or the first ones.
    pub has_live_psns: bool,
    /// Each user's live objects.
    pub users: BTreeMap<Owner, IaValues>,
    /// What a user without objects has: zero for each kind that this kernel lists.
    pub nothing: IaValues,
}

/// What the kernel told.
#[derive(Debug, Default)]
pub struct Dump {
    pub devices: Vec<Device>,
    /// Why some devices, or all, are missing.
    pub failure: Option<String>,
}

/// Finds owners. The kernel names the thread that made an object, and only while that thread lives; the others in its
/// context, or an earlier dump, may still tell.
#[derive(Debug, Default)]
struct Owners {
    by_thread: HashMap<u32, Option<u32>>,
    by_context: HashMap<u32, u32>,
}

impl Owners {
    fn of_thread(&mut self, thread: u32, earlier: &Self) -> Option<u32> {
        let read = || Some(proc_file::<Status>(thread, "status")?.tgid as u32);
        *self
            .by_thread
            .entry(thread)
            .or_insert_with(|| earlier.by_thread.get(&thread).copied().unwrap_or_else(read))
    }
}

/// An object whose owner may have to wait for the rest of the dump.
struct Claim {
    owner: Option<Owner>,
    context: Option<u32>,
}

/// Takes dumps, one after another.
#[derive(Default)]
pub struct Dumper {
    /// Open during a dump only, because it keeps ib_core from being unloaded.
    socket: Option<Socket>,
    buffer: Vec<u8>,
    /// By the device's index: whether it has live PSNs, and its owners in the dump before.
    known: HashMap<u32, (bool, Owners)>,
}

fn has_live_psns(device: &str) -> bool {
    let folder = Path::new("/sys").join(DEVICES).join(device);
    let driver = fs::read_link(folder.join("device/driver")).unwrap_or_default();
    // Of all drivers, only Soft-RoCE has both of these.
    let is_soft_roce =
        folder.join("parent").exists() && folder.join("ports/1/hw_counters/sent_pkts").exists();
    is_soft_roce || driver.ends_with("mlx5_core") || driver.ends_with("mlx4_core")
}

fn qp(object: Attributes) -> Option<Qp> {
    Some(Qp {
        qp_num: object.number(LQPN)?,
        port: object.number::<u32>(PORT_INDEX).and_then(|port| port.try_into().ok()),
        kind: u32::from(object.last_byte(TYPE)?).into(),
        state: u32::from(object.number::<u8>(STATE)?).into(),
        pd: object.number(PDN),
        peer_qp_num: object.number(RQPN).filter(|peer| *peer != 0),
        send_psn: object.number(SQ_PSN),
        receive_psn: object.number(RQ_PSN),
        ..Qp::default()
    })
}

impl Dumper {
    /// Asks for everything.
    pub fn dump(&mut self) -> Dump {
        // Opening the socket would have the kernel load the module.
        if !Path::new("/sys/module/ib_core").exists() {
            return Dump { failure: Some("the kernel has not loaded ib_core".to_owned()), ..Dump::default() };
        }
        let mut listed: Vec<(u32, String)> = Vec::new();
        let result = self
            .ask(&wire::devices_request(), |it| listed.extend(it.number(DEV_INDEX).zip(it.text(DEV_NAME))));
        let mut dump = Dump { failure: result.err().map(|error| error.to_string()), ..Dump::default() };
        self.known.retain(|known, _| listed.iter().any(|(index, _)| index == known));
        for (index, name) in listed {
            match self.device(index, &name) {
                Ok(device) => dump.devices.push(device),
                Err(error) => dump.failure = Some(format!("{name}: {error}")),
            }
        }
        self.socket = None;
        dump
    }

    /// Sends a request, and hands each message of the answer to `take`.
    fn ask(&mut self, request: &[u8], mut take: impl FnMut(Attributes)) -> io::Result<()> {
        // After a failure the socket is dropped, with whatever is left in it.
        let socket = self.socket.take().map_or_else(|| Socket::new(NETLINK_RDMA), Ok)?;
        socket.send(request, 0)?;
        self.buffer.reserve(DATAGRAM_BYTES - self.buffer.len().min(DATAGRAM_BYTES));
        loop {
            self.buffer.clear();
            match socket.recv(&mut self.buffer, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?,
            };
            if wire::messages(&self.buffer, &mut take)? {
                self.socket = Some(socket);
                return Ok(());
            }
        }
    }

    fn device(&mut self, index: u32, name: &str) -> io::Result<Device> {
        let (has_live_psns, earlier) =
            self.known.remove(&index).unwrap_or_else(|| (has_live_psns(name), Owners::default()));
        let mut owners = Owners::default();
        let result = self.objects(index, &mut owners, &earlier);
        self.known.insert(index, (has_live_psns, if result.is_ok() { owners } else { earlier }));
        Ok(Device { name: name.to_owned(), has_live_psns, ..result? })
    }

    fn objects(&mut self, index: u32, owners: &mut Owners, earlier: &Owners) -> io::Result<Device> {
        use IaCounter::*;
        let mut device = Device::default();
        let mut contexts_of_pds: HashMap<u32, u32> = HashMap::new();
        let (mut claims, mut qp_claims) = (Vec::new(), Vec::new());
        let kinds = [
            (Kind::Qp, Some(QpLive)),
            (Kind::Context, None),
            (Kind::Pd, Some(PdLive)),
            (Kind::Cq, Some(CqLive)),
            (Kind::Srq, Some(SrqLive)),
            (Kind::Mr, Some(MrLive)),
        ];
        for (kind, counter) in kinds {
            let mut messages = 0;
            let result = self.ask(&wire::objects_request(index, kind), |message| {
                messages += 1;
                for object in message.objects(kind) {
                    let pid = object.number(PID).and_then(|thread| owners.of_thread(thread, earlier));
                    let owner = pid.map(Owner::Process).or_else(|| object.text(KERN_NAME).map(Owner::Kernel));
                    let (context, pd): (Option<u32>, Option<u32>) = (object.number(CTXN), object.number(PDN));
                    contexts_of_pds.extend(pd.zip(context));
                    if let Some(qp) = (kind == Kind::Qp).then(|| qp(object)).flatten() {
                        device.qps.push(qp);
                        qp_claims.push(claims.len());
                    }
                    claims.push((Claim { owner, context }, pd, counter, object.registered_bytes()));
                }
            });
            match result {
                Ok(()) => counter.into_iter().for_each(|counter| device.nothing.set(counter, Some(0))),
                // Kernels before 5.13 list neither.
                Err(_) if matches!(kind, Kind::Context | Kind::Srq) => {}
                Err(error) => return Err(error),
            }
            device.is_whole |= kind == Kind::Qp && messages <= 1;
        }
        device.nothing.set(MrLiveBytes, Some(0));

        for (claim, pd, ..) in &mut claims {
            claim.context = claim.context.or_else(|| contexts_of_pds.get(pd.as_ref()?).copied());
            if let (Some(context), Some(Owner::Process(pid))) = (claim.context, &claim.owner) {
                owners.by_context.entry(context).or_insert(*pid);
            }
        }
        for (Claim { owner, context }, _, counter, bytes) in &mut claims {
            if let (None, Some(context)) = (&owner, *context) {
                let pid = owners.by_context.get(&context).or(earlier.by_context.get(&context)).copied();
                owners.by_context.extend(pid.map(|pid| (context, pid)));
                *owner = pid.map(Owner::Process);
            }
            let Some(owner) = owner else { continue };
            let live = device.users.entry(owner.clone()).or_insert(device.nothing);
            counter.iter().for_each(|counter| live.add(*counter, 1));
            live.add(MrLiveBytes, bytes.unwrap_or(0));
        }
        for (qp, claim) in device.qps.iter_mut().zip(qp_claims) {
            qp.owner = claims[claim].0.owner.take();
        }
        self.add_addresses(index, &mut device.qps)?;
        Ok(device)
    }

    fn add_addresses(&mut self, index: u32, qps: &mut [Qp]) -> io::Result<()> {
        let mut by_qp: HashMap<u32, [SocketAddr; 2]> = HashMap::new();
        let entry = |id: Attributes| Some((id.number(LQPN)?, [id.address(SRC_ADDR)?, id.address(DST_ADDR)?]));
        self.ask(&wire::objects_request(index, Kind::CmId), |ids| {
            by_qp.extend(ids.objects(Kind::CmId).filter_map(entry))
        })?;
        for qp in qps.iter_mut().filter(|qp| qp.kind.is_connected()) {
            qp.addresses = by_qp.remove(&qp.qp_num).map(Box::new);
        }
        Ok(())
    }
}
