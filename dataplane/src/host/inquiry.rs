//! Asks a target what it has, through a controller without I/O queues.

use std::net::SocketAddr;

use shunt_fabric::host::{self as protocol, Initiator, discovery, namespaces};
use shunt_netstack::Nanos;
use shunt_nvme_spec::Command;

use super::{Controller, Discovery, Error, Host, Link, Namespace, Options};
use crate::step::now;

/// What [`identify`] finds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subsystem {
    /// The one that answered.
    pub controller: Controller,
    /// Those that this host can see, in the order of their ids.
    pub namespaces: Vec<Namespace>,
}

/// Reads the discovery log of the subsystem in `options`, which is usually
/// [`Nqn::discovery`](super::Nqn::discovery). Referrals are listed, not followed.
pub fn discover(link: Link, target: SocketAddr, options: &Options) -> Result<Discovery, Error> {
    // With a keep-alive timer, it would be asking for a persistent controller.
    let options = protocol::Options { keep_alive_ms: 0, ..options.for_protocol() };
    visit(link, target, options, |host| discovery::read(|command| ask(host, command)))
}

/// Describes the subsystem in `options`.
pub fn identify(link: Link, target: SocketAddr, options: &Options) -> Result<Subsystem, Error> {
    visit(link, target, options.for_protocol(), |host| {
        let is_discovery = options.subsystem.is_discovery();
        let found = if is_discovery { Vec::new() } else { namespaces(|command| ask(host, command))? };
        Ok(Subsystem { controller: host.controller().clone(), namespaces: found })
    })
}

fn visit<T>(
    link: Link,
    target: SocketAddr,
    options: protocol::Options,
    work: impl FnOnce(&mut Host) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut host =
        Host::bring_up(link, target, protocol::Options { io_queues: 0, reconnect_ms: 0, ..options })?;
    let found = work(&mut host)?;
    // Nothing was written, so nothing depends on how this goes.
    let _ = host.shut_down();
    Ok(found)
}

fn ask(host: &mut Host, command: Command) -> Result<Vec<u8>, Error> {
    host.0.ask(&command, now());
    host.block(Nanos::MAX, Initiator::answer)?.expect("it waits for as long as it takes")
}
