//! A TCP proxy in front of one MongoDB server or router, which can spoil a chosen command.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use anyhow::{Context, Result};
use bson::RawDocument;

use super::client::{command_of, read_message};
use crate::instance::wait_until;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The server applies the command, and the connection breaks in place of the reply.
    LoseReply,
    /// The connection breaks, and the command waits for [`Proxy::deliver_late`].
    Delay,
    /// The command is swallowed and the connection stays open.
    HangBefore,
    /// The server applies the command, its reply is swallowed and the connection stays open.
    HangAfter,
}

pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    server: SocketAddr,
    armed: Mutex<Option<Armed>>,
    struck: AtomicBool,
    delayed: Mutex<Option<Vec<u8>>>,
    closed: AtomicBool,
}

struct Armed {
    fault: Fault,
    command: String,
    target: String,
}

impl Proxy {
    pub fn start(server: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let shared = Arc::new(Shared {
            server,
            armed: Mutex::default(),
            struck: AtomicBool::default(),
            delayed: Mutex::default(),
            closed: AtomicBool::default(),
        });
        let proxy = Self { address: listener.local_addr()?, shared: shared.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst)) {
                let shared = shared.clone();
                thread::spawn(move || shared.relay(client));
            }
        });
        Ok(proxy)
    }

    /// The driver polls instead of streaming heartbeats, so that every request has one reply.
    pub fn url(&self, database: &str) -> String {
        format!("mongodb://{}/{database}?directConnection=true&serverMonitoringMode=poll", self.address)
    }

    /// Spoils the next `command` whose collection starts with `target`.
    pub fn arm(&self, fault: Fault, command: &str, target: &str) {
        self.shared.struck.store(false, SeqCst);
        *self.shared.armed.lock().unwrap() = Some(Armed { fault, command: command.into(), target: target.into() });
    }

    pub fn has_struck(&self) -> bool {
        self.shared.struck.load(SeqCst)
    }

    pub fn wait_struck(&self) -> Result<()> {
        wait_until("the command to spoil", || Ok(self.has_struck().then_some(())))
    }

    /// Sends the delayed command at last, and returns the `n` of its reply: how many documents it wrote.
    pub fn deliver_late(&self) -> Result<i32> {
        let request = self.shared.delayed.lock().unwrap().take().context("no command was delayed")?;
        let mut server = TcpStream::connect(self.shared.server)?;
        server.write_all(&request)?;
        Ok(command_of(&read_message(&mut server)?).context("not a reply")?.get_i32("n")?)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        // Wakes the accepting thread.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    /// Ends when either side closes, which closes the other.
    fn relay(&self, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.server)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        loop {
            let request = read_message(&mut client)?;
            let is_chosen = |armed: &mut Armed| command_of(&request).is_some_and(|command| armed.matches(command));
            let fault = self.armed.lock().unwrap().take_if(is_chosen).map(|armed| armed.fault);
            match fault {
                Some(Fault::Delay) => *self.delayed.lock().unwrap() = Some(request),
                Some(Fault::HangBefore) => {}
                _ => {
                    server.write_all(&request)?;
                    let reply = read_message(&mut server)?;
                    if fault.is_none() {
                        client.write_all(&reply)?;
                        continue;
                    }
                }
            }
            self.struck.store(true, SeqCst);
            if matches!(fault, Some(Fault::Delay | Fault::LoseReply)) {
                return client.shutdown(Shutdown::Both);
            }
        }
    }
}

impl Armed {
    fn matches(&self, command: &RawDocument) -> bool {
        command.iter().next().and_then(Result::ok).is_some_and(|(name, target)| {
            name.as_str() == self.command && target.as_str().is_some_and(|target| target.starts_with(&self.target))
        })
    }
}
