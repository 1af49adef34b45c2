//! A host of blocking sockets, which costs little for each connection and can be made to misbehave.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use shunt_fabric::host::{Options, command};
use shunt_fabric::limits::MAX_QUEUE_SIZE;
use shunt_fabric::tcp::{Digest, Digests, HostConnection};
use shunt_fabric::{HostEvent, Nqn};
use shunt_nvme_spec::Command;
use shunt_nvme_spec::fabrics::ANY_CONTROLLER;
use shunt_nvme_spec::registers::{Cc, offset};
use socket2::{Domain, Socket, Type};

use crate::link::{self, HOST_END};
use crate::server::ADDRESS;

/// A target takes only so many connections from one address.
const ADDRESSES: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct PlainHost {
    address: IpAddr,
    options: Options,
}

pub struct Queue {
    stream: TcpStream,
    protocol: HostConnection,
    out: Vec<u8>,
}

fn address(host: usize) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, 100 + (host % ADDRESSES) as u8).into()
}

pub fn name(host: usize) -> Nqn {
    format!("nqn.2026-12.org.example:plain-{host}").parse().expect("it is valid")
}

/// Call it at the host's end.
pub fn add_addresses() -> Result<()> {
    (0..ADDRESSES)
        .try_for_each(|host| link::run(&format!("ip address add {}/24 dev {HOST_END}", address(host))))
}

impl PlainHost {
    pub fn new(number: usize, subsystem: Nqn) -> Self {
        let options = Options::new(name(number), (number as u128 + 1).to_le_bytes(), subsystem);
        // Long enough to need no keep-alive, and yet a timer for the target to keep.
        Self { address: address(number), options: Options { keep_alive_ms: 600_000, ..options } }
    }

    /// A connection on which nothing has been said. Dropping it resets it, as Linux does.
    pub fn dial(&self) -> Result<Queue> {
        let mut out = Vec::new();
        let protocol = HostConnection::new(Digests::default(), MAX_QUEUE_SIZE - 1, &mut out);
        Ok(Queue { stream: self.stream(ADDRESS.port())?, protocol, out })
    }

    /// Sends a ClientHello, and hangs up once the target has begun its own.
    pub fn greet(&self, port: u16, hello: &[u8]) -> Result<()> {
        const HANDSHAKE: [u8; 1] = [22];
        let (mut stream, mut kind) = (self.stream(port)?, [0]);
        stream.write_all(hello).and_then(|()| stream.read_exact(&mut kind))?;
        ensure!(kind == HANDSHAKE, "the target has refused a ClientHello");
        Ok(())
    }

    fn stream(&self, port: u16) -> Result<TcpStream> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&SocketAddr::new(self.address, 0).into())?;
        socket.connect_timeout(&SocketAddr::new(ADDRESS.ip(), port).into(), PATIENCE)?;
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE)))?;
        Ok(stream)
    }

    /// An enabled controller's admin queue, and then its I/O queues.
    pub fn connect(&self, io_queues: u16) -> Result<Vec<Queue>> {
        let (mut admin, controller) = self.queue(ANY_CONTROLLER, 0)?;
        let enabled = Cc(0).with_iosqes(Cc::IOSQES).with_iocqes(Cc::IOCQES).with_enabled(true);
        admin.run(&command::set_property(offset::CC, enabled.0), &[])?;
        let others = (1..=io_queues).map(|qid| Ok(self.queue(controller, qid)?.0));
        [Ok(admin)].into_iter().chain(others).collect()
    }

    /// A connected queue, and its controller's id.
    pub fn queue(&self, controller: u16, qid: u16) -> Result<(Queue, u16)> {
        let mut queue = self.dial()?;
        queue.wait()?;
        let (connect, data) = command::connect(&self.options, controller, qid, MAX_QUEUE_SIZE);
        let controller = queue.run(&connect, &data)?;
        Ok((queue, controller as u16))
    }
}

impl Queue {
    /// Sends the command, and its data only if that goes in the capsule.
    pub fn submit(&mut self, command: &Command, data: &[u8]) -> Result<()> {
        let Some(submitted) = self.protocol.submit(command, &mut self.out) else {
            bail!("the queue is full")
        };
        if submitted.in_capsule {
            self.out.extend(data);
            self.protocol.end_data(Digest::default(), &mut self.out);
        }
        Ok(self.stream.write_all(&std::mem::take(&mut self.out))?)
    }

    pub fn run(&mut self, command: &Command, data: &[u8]) -> Result<u64> {
        self.submit(command, data).and_then(|()| self.wait())
    }

    /// Closes it once the target has, which would otherwise wait for that.
    pub fn outlast(mut self) -> Result<()> {
        let is_open = self.stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        ensure!(!is_open, "the target has left a connection open");
        Ok(())
    }

    /// For the one answer that is due, and returns its result.
    fn wait(&mut self) -> Result<u64> {
        self.stream.write_all(&std::mem::take(&mut self.out))?;
        let mut bytes = [0; 8192];
        loop {
            let len = self.stream.read(&mut bytes)?;
            ensure!(len > 0, "the target has closed a connection");
            let mut rest = &bytes[..len];
            while let (used, Some(event)) = self.protocol.receive(rest, &mut self.out) {
                rest = &rest[used..];
                match event {
                    HostEvent::Ready => return Ok(0),
                    HostEvent::Complete { status, result, .. } if status.is_success() => return Ok(result),
                    HostEvent::Data { .. } => {}
                    other => bail!("the target has answered with {other:?}"),
                }
            }
        }
    }
}
