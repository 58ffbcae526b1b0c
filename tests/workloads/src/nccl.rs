//! NCCL's own InfiniBand transport, with host memory and no GPU.
//!
//! NCCL keeps that transport behind a table of functions, `ncclNetIb`, which needs no CUDA. The table is not
//! exported, but the released libraries keep their symbols. Its layout is in NCCL's `src/include/plugin/net`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use object::{Object, ObjectSymbol};

/// What a listener gives out, for another rank to connect to it.
pub type Address = [u8; 128];

type Opaque = *mut c_void;
/// Zero for success.
type Status = c_int;
/// `ncclNetCommConfig`, which holds a traffic class alone.
type Config = c_int;

const DEVICE: c_int = 0;
const DEFAULT_CONFIG: Config = -1;
const HOST_MEMORY: c_int = 1;
const TAG: c_int = 0;

/// Version 10 of the interface came with NCCL 2.26. Versions 11 and 12, from 2.28 on, add a context.
const FIRST_SUPPORTED: c_int = 2_26_00;
const FIRST_WITH_CONTEXT: c_int = 2_28_00;

#[repr(C)]
union Init {
    plain: unsafe extern "C" fn(logger: Opaque, profiler: Opaque) -> Status,
    with_context:
        unsafe extern "C" fn(*mut Opaque, id: u64, *mut Config, logger: Opaque, profiler: Opaque) -> Status,
}

#[repr(C)]
union Listen {
    plain: unsafe extern "C" fn(c_int, *mut Address, *mut Opaque) -> Status,
    with_context: unsafe extern "C" fn(Opaque, c_int, *mut Address, *mut Opaque) -> Status,
}

#[repr(C)]
union Connect {
    plain: unsafe extern "C" fn(c_int, *mut Config, *mut Address, *mut Opaque, *mut Opaque) -> Status,
    with_context: unsafe extern "C" fn(Opaque, c_int, *mut Address, *mut Opaque, *mut Opaque) -> Status,
}

/// How `ncclNet_t` begins.
#[repr(C)]
struct Table {
    name: *const c_char,
    init: Init,
    devices: unsafe extern "C" fn(*mut c_int) -> Status,
    properties: Opaque,
    listen: Listen,
    connect: Connect,
    accept: unsafe extern "C" fn(Opaque, *mut Opaque, *mut Opaque) -> Status,
    register: unsafe extern "C" fn(Opaque, *mut u8, usize, c_int, *mut Opaque) -> Status,
    register_dma_buffer: Opaque,
    deregister: unsafe extern "C" fn(Opaque, Opaque) -> Status,
    send: unsafe extern "C" fn(Opaque, *mut u8, usize, c_int, Opaque, Opaque, *mut Opaque) -> Status,
    receive: unsafe extern "C" fn(
        Opaque,
        c_int,
        *mut *mut u8,
        *mut usize,
        *mut c_int,
        *mut Opaque,
        *mut Opaque,
        *mut Opaque,
    ) -> Status,
    flush: Opaque,
    test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Status,
    close_sender: unsafe extern "C" fn(Opaque) -> Status,
    close_receiver: unsafe extern "C" fn(Opaque) -> Status,
    close_listener: unsafe extern "C" fn(Opaque) -> Status,
}

#[track_caller]
fn check(status: Status, what: &str) {
    assert_eq!(status, 0, "NCCL cannot {what}; NCCL_DEBUG=INFO tells why");
}

/// How far `ncclNetIb` is from `ncclGetVersion`, which is exported.
fn distance_to_table(library: &Path) -> isize {
    let file = File::open(library).expect("the library is readable");
    // SAFETY: nothing changes a library that is in use.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.expect("the library can be mapped");
    let elf = object::File::parse(&*bytes).expect("the library is ELF");
    let address = |name| elf.symbol_by_name(name).expect("the library keeps its symbols").address() as isize;
    address("ncclNetIb") - address("ncclGetVersion")
}

/// The transport, on the first RDMA device.
#[derive(Clone, Copy)]
pub struct Transport {
    table: &'static Table,
    context: Option<Opaque>,
    /// Such as 22707 for 2.27.7.
    pub version: c_int,
}

/// Waits for one connection.
pub struct Listener(Opaque);

/// One end of a connection, which has no buffers yet.
pub struct Connection {
    raw: NonNull<c_void>,
    is_sender: bool,
}

/// A send or a receive that has been posted.
pub struct Pending(NonNull<c_void>);

impl Transport {
    /// Loads `libnccl.so.2` for good.
    pub fn load(library: &Path) -> Self {
        let path = CString::new(library.as_os_str().as_bytes()).expect("a path holds no NUL");
        let (mut version, mut devices, mut context, mut config) = (0, 0, null_mut(), DEFAULT_CONFIG);
        // SAFETY: the symbols have these types, and the version tells which member of a union is there.
        unsafe {
            let loaded = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!loaded.is_null(), "cannot load NCCL: {:?}", CStr::from_ptr(libc::dlerror()));
            let anchor = libc::dlsym(loaded, c"ncclGetVersion".as_ptr());
            let get_version =
                mem::transmute::<Opaque, Option<unsafe extern "C" fn(*mut c_int) -> Status>>(anchor);
            check(get_version.expect("the library is NCCL")(&mut version), "tell its version");
            assert!(
                version >= FIRST_SUPPORTED,
                "NCCL {version} has an older interface than this program knows"
            );
            let table: &Table = &*anchor.wrapping_byte_offset(distance_to_table(library)).cast();
            let status = match version {
                FIRST_WITH_CONTEXT.. => {
                    (table.init.with_context)(&mut context, 0, &mut config, null_mut(), null_mut())
                }
                _ => (table.init.plain)(null_mut(), null_mut()),
            };
            check(status, "start its transport");
            check((table.devices)(&mut devices), "count devices");
            assert!(devices > 0, "NCCL finds no RDMA device");
            Self { table, context: (version >= FIRST_WITH_CONTEXT).then_some(context), version }
        }
    }

    /// Begins to listen.
    pub fn listen(self) -> (Listener, Address) {
        let (mut listener, mut address) = (null_mut(), [0; _]);
        // SAFETY: having a context tells which member of the union is there.
        let status = unsafe {
            match self.context {
                Some(context) => {
                    (self.table.listen.with_context)(context, DEVICE, &mut address, &mut listener)
                }
                None => (self.table.listen.plain)(DEVICE, &mut address, &mut listener),
            }
        };
        check(status, "listen");
        (Listener(listener), address)
    }

    /// Takes one step towards the sending end. NCCL keeps its progress in `address`.
    pub fn try_connect(self, address: &mut Address) -> Option<Connection> {
        let (mut raw, mut offload, mut config) = (null_mut(), null_mut(), DEFAULT_CONFIG);
        // SAFETY: having a context tells which member of the union is there.
        let status = unsafe {
            match self.context {
                Some(context) => {
                    (self.table.connect.with_context)(context, DEVICE, address, &mut raw, &mut offload)
                }
                None => (self.table.connect.plain)(DEVICE, &mut config, address, &mut raw, &mut offload),
            }
        };
        check(status, "connect");
        Some(Connection { raw: NonNull::new(raw)?, is_sender: true })
    }

    /// Takes one step towards the receiving end.
    pub fn try_accept(self, listener: &Listener) -> Option<Connection> {
        let (mut raw, mut offload) = (null_mut(), null_mut());
        // SAFETY: the listener is open.
        check(unsafe { (self.table.accept)(listener.0, &mut raw, &mut offload) }, "accept");
        Some(Connection { raw: NonNull::new(raw)?, is_sender: false })
    }

    /// Stops listening.
    pub fn close_listener(self, listener: Listener) {
        // SAFETY: the listener is open, and is used no more.
        check(unsafe { (self.table.close_listener)(listener.0) }, "close a listener");
    }

    /// Gives a connection `slots` buffers, each for one message of `bytes`.
    pub fn channel(self, connection: Connection, slots: usize, bytes: usize) -> Channel {
        let (mut memory, mut region) = (vec![0; slots * bytes], null_mut());
        // SAFETY: the channel keeps the memory for as long as it is registered.
        let status = unsafe {
            (self.table.register)(
                connection.raw.as_ptr(),
                memory.as_mut_ptr(),
                memory.len(),
                HOST_MEMORY,
                &mut region,
            )
        };
        check(status, "register memory");
        Channel { table: self.table, connection, memory, bytes, region }
    }
}

/// One end of a connection, with its buffers.
pub struct Channel {
    table: &'static Table,
    connection: Connection,
    memory: Vec<u8>,
    bytes: usize,
    region: Opaque,
}

impl Channel {
    /// A buffer, which must not have a request pending.
    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        &mut self.memory[slot * self.bytes..][..self.bytes]
    }

    /// Sends a buffer, or receives into it. A send is put off until its receive has been posted.
    pub fn try_post(&mut self, slot: usize) -> Option<Pending> {
        let (raw, mut data, mut bytes) =
            (self.connection.raw.as_ptr(), self.slot(slot).as_mut_ptr(), self.bytes);
        let (mut request, mut profile, mut tag) = (null_mut(), null_mut(), TAG);
        // SAFETY: the connection is open, and the buffer is in its region.
        let status = unsafe {
            match self.connection.is_sender {
                true => (self.table.send)(raw, data, bytes, tag, self.region, profile, &mut request),
                false => (self.table.receive)(
                    raw,
                    1,
                    &mut data,
                    &mut bytes,
                    &mut tag,
                    &mut self.region,
                    &mut profile,
                    &mut request,
                ),
            }
        };
        check(status, "post a request");
        NonNull::new(request).map(Pending)
    }

    /// Polls, and gives the request back unless it is done.
    pub fn test(&mut self, request: Pending) -> Option<Pending> {
        let mut done = 0;
        // SAFETY: NCCL frees a request only when it says that it is done.
        check(unsafe { (self.table.test)(request.0.as_ptr(), &mut done, null_mut()) }, "complete a request");
        (done == 0).then_some(request)
    }

    /// Destroys its region, QPs and CQ.
    pub fn close(self) {
        let (table, raw) = (self.table, self.connection.raw.as_ptr());
        let close = if self.connection.is_sender { table.close_sender } else { table.close_receiver };
        // SAFETY: both are alive, and are used no more.
        unsafe {
            check((table.deregister)(raw, self.region), "deregister memory");
            check(close(raw), "close a connection");
        }
    }
}
