//! The clients of `serve`: who each is, and the limits on what a stalled one may hold.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::Uid;
use tokio::net::{TcpListener, TcpStream};

use crate::os::sudo_user::SudoUser;

/// Beyond this many connections the oldest is closed, so that idle clients cannot use up our descriptors.
const CONNECTIONS: usize = 64;
/// How long a client may take to ask, and how long it may then go without reading.
const PATIENCE: Duration = Duration::from_secs(10);
/// Beyond this many bytes in earlier pages that are still being sent, their oldest readers are dropped.
const EARLIER_PAGES_BYTES: usize = 48 << 20;

/// One connection.
#[derive(Debug)]
pub struct Connection {
    socket: std::net::TcpStream,
    has_asked: AtomicBool,
}

impl Connection {
    fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// The user at the other end, if that is on this host and in our network namespace.
    fn user(&self) -> Option<Uid> {
        let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
        let ends = [self.socket.peer_addr().ok()?, self.socket.local_addr().ok()?].map(plain);
        let mut sockets = [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|list| list()).flatten();
        // A socket that its owner has closed has no inode, and is listed as root's.
        let theirs =
            sockets.find(|it| it.inode != 0 && [it.local_address, it.remote_address].map(plain) == ends)?;
        Some(Uid::from_raw(theirs.uid))
    }

    /// Whether the other end is root, the user that we run as, or the one who ran sudo.
    pub fn is_trusted(&self) -> bool {
        let is_caller = |user: Uid| SudoUser::behind_sudo().is_some_and(|caller| caller.uid == user);
        self.user().is_some_and(|user| user.is_root() || user == Uid::effective() || is_caller(user))
    }
}

/// What a request knows of its connection. None if there was no descriptor for that.
#[derive(Clone, Debug)]
pub struct Client(pub Option<Arc<Connection>>);

/// Accepts connections, and closes those that are too old or too slow.
pub struct Entrance {
    listener: TcpListener,
    recent: VecDeque<Weak<Connection>>,
}

impl Entrance {
    /// The entrance at `listener`.
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, recent: VecDeque::new() }
    }

    fn admit(&mut self, stream: &TcpStream) -> io::Result<Arc<Connection>> {
        setsockopt(stream, sockopt::TcpUserTimeout, &(PATIENCE.as_millis() as u32))?;
        let socket = stream.as_fd().try_clone_to_owned()?.into();
        let connection = Arc::new(Connection { socket, has_asked: AtomicBool::new(false) });
        self.recent.retain(|known| known.strong_count() > 0);
        self.recent.push_back(Arc::downgrade(&connection));
        if self.recent.len() > CONNECTIONS {
            self.recent.pop_front().and_then(|oldest| oldest.upgrade()).inspect(|oldest| oldest.close());
        }
        let awaited = Arc::downgrade(&connection);
        tokio::spawn(async move {
            tokio::time::sleep(PATIENCE).await;
            awaited.upgrade().filter(|it| !it.has_asked.load(Ordering::Relaxed)).inspect(|it| it.close());
        });
        Ok(connection)
    }
}

impl Listener for Entrance {
    type Io = TcpStream;
    type Addr = Client;

    async fn accept(&mut self) -> (TcpStream, Client) {
        let (stream, _) = Listener::accept(&mut self.listener).await;
        let client = Client(self.admit(&stream).ok());
        (stream, client)
    }

    fn local_addr(&self) -> io::Result<Client> {
        Ok(Client(None))
    }
}

impl Connected<IncomingStream<'_, Entrance>> for Client {
    fn connect_info(stream: IncomingStream<'_, Entrance>) -> Self {
        stream.remote_addr().clone()
    }
}

/// A connection, and the address and size of the page that it is being sent.
type Delivery = (Weak<Connection>, (usize, usize));

/// The pages that are being sent, oldest first. A connection ends with its page.
#[derive(Default)]
pub struct Deliveries(Mutex<VecDeque<Delivery>>);

impl Deliveries {
    /// Notes that `page` goes to `connection`, and makes room for that.
    pub fn begin(&self, connection: &Arc<Connection>, page: &Bytes) {
        connection.has_asked.store(true, Ordering::Relaxed);
        let newest = (page.as_ptr().addr(), page.len());
        let mut deliveries = self.0.lock().expect("nothing here panics");
        deliveries.retain(|(connection, _)| connection.strong_count() > 0);
        let earlier_bytes = |deliveries: &VecDeque<Delivery>| {
            let pages: HashSet<(usize, usize)> = deliveries.iter().map(|(_, page)| *page).collect();
            // One earlier page may have any size, so that two clients of a huge report do not drop each other.
            let sizes = || pages.iter().filter(|page| **page != newest).map(|(_, size)| *size);
            sizes().sum::<usize>() - sizes().max().unwrap_or(0)
        };
        while earlier_bytes(&deliveries) > EARLIER_PAGES_BYTES {
            deliveries.pop_front().and_then(|(oldest, _)| oldest.upgrade()).inspect(|oldest| oldest.close());
        }
        deliveries.push_back((Arc::downgrade(connection), newest));
    }
}
