//! Ports, listeners and client-server pairs, all on loopback.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use crate::process::text_of;
use crate::{Cmd, Process, Test, cmd};

impl Test {
    /// A TCP port that is free, and that this test has not been given before.
    pub fn port(&self) -> u16 {
        port_of(&self.listener())
    }

    fn listener(&self) -> TcpListener {
        loop {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("loopback has a free port");
            if self.ports_used.borrow_mut().insert(port_of(&listener)) {
                return listener;
            }
        }
    }

    /// Waits until something listens on a TCP port, without connecting to it.
    #[track_caller]
    pub fn wait_for_listener(&self, port: u16) {
        self.wait_for(format_args!("a listener on port {port}"), || is_listening(port));
    }

    /// Waits until something listens on a port of the RDMA connection manager.
    #[track_caller]
    pub fn wait_for_cm_listener(&self, port: u16) {
        self.wait_for(format_args!("a CM listener on port {port}"), || {
            let ids = self.run(&cmd!("rdma resource show cm_id")).success().stdout;
            self.started.borrow_mut().pop();
            ids.lines().any(|id| id.contains("state LISTEN") && id.contains(&format!(":{port} ")))
        });
    }

    /// Starts `server`, and waits until it listens on the TCP port.
    #[track_caller]
    pub fn serve(&self, server: &Cmd, port: u16) -> Process<'_> {
        let mut process = self.spawn(server);
        process.wait_until(&format!("the listener on port {port}"), |_| is_listening(port));
        process
    }

    /// The server's and the client's command for a program that, like perftest and the pingpongs, takes
    /// `-p PORT` and the server's address. The client goes through the relay.
    pub fn pair(&self, program: &Cmd) -> (Cmd, Cmd, Relay<'_>) {
        let relay = Relay { t: self, listener: self.listener(), server_port: self.port(), client: None };
        relay.listener.set_nonblocking(true).expect("it is a socket");
        let server = program.clone().arg("-p").arg(relay.server_port);
        let client = program.clone().arg("-p").arg(port_of(&relay.listener)).arg(Ipv4Addr::LOCALHOST);
        (server, client, relay)
    }
}

fn port_of(listener: &TcpListener) -> u16 {
    listener.local_addr().expect("it is bound").port()
}

fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let sockets = text_of("/proc/net/tcp") + &text_of("/proc/net/tcp6");
    sockets.lines().any(|socket| {
        let mut fields = socket.split_whitespace();
        fields.nth(1).is_some_and(|local| local.ends_with(&suffix)) && fields.nth(1) == Some(LISTEN)
    })
}

/// Stands between a client and its server, and holds the client until told. So the two may start in any
/// order, and both can be attached to after they have opened their device and before any traffic.
pub struct Relay<'t> {
    t: &'t Test,
    listener: TcpListener,
    server_port: u16,
    client: Option<TcpStream>,
}

impl Relay<'_> {
    /// Waits until the server listens and the client is held.
    #[track_caller]
    pub fn wait_for_both(&mut self) {
        if self.client.is_none() {
            self.client = Some(self.t.wait_for_value("the client to call", || self.listener.accept().ok()).0);
        }
        self.t.wait_for_listener(self.server_port);
    }

    /// Lets them meet.
    #[track_caller]
    pub fn release(mut self) {
        self.wait_for_both();
        let client = self.client.expect("it has called");
        let server = TcpStream::connect((Ipv4Addr::LOCALHOST, self.server_port)).expect("the server listens");
        for ends in [[&client, &server], [&server, &client]] {
            let [mut from, mut to] = ends.map(|end| end.try_clone().expect("there is a free descriptor"));
            to.set_nodelay(true).expect("it is a TCP socket");
            // A broken connection is for the programs at its ends to report.
            thread::spawn(move || _ = (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
        }
    }
}
