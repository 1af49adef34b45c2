//! The other machines on the network, and the loads that they run.

use std::net::SocketAddr;

use shunt_netstack::link::memory::MemoryLink;
use shunt_netstack::{Pool, Region, SECOND, Stack, StackConfig};

use super::setup::address;
use super::{Fabric, World, mac};
use crate::Error;
use crate::host::rdma::{FRAMES, rdma_carrier};
use crate::host::{Carrier, HOST_FRAMES, carrier};
use crate::load::{Generator, LoadConfig, LoadReport};

impl World {
    /// Plugs another machine into the network. The caller steps it.
    pub fn add_machine(&mut self) -> Stack<MemoryLink> {
        self.machines += 1;
        self.boot(self.machines)
    }

    pub(super) fn boot(&mut self, machine: u8) -> Stack<MemoryLink> {
        let frames = HOST_FRAMES + StackConfig::reserve(1) + MemoryLink::FRAMES;
        let pool = Pool::new(Region::anonymous(frames, 0).expect("there is memory").share(frames));
        let link = self.wire.link(mac(machine), self.mtu, pool);
        let (addresses, secret) = (vec![address(machine)], self.rng.u128(..).to_le_bytes());
        let seeds = StackConfig { addresses, listeners: Vec::new(), secret }.seeds(1);
        Stack::new(seeds.expect("one core needs no descriptor").remove(0), link)
    }

    /// The network of the RDMA ports.
    pub fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().expect("there is an RDMA port")
    }

    pub(crate) fn carrier(&mut self, machine: u8, target: SocketAddr) -> Box<dyn Carrier> {
        if !self.config().ports.iter().any(|port| port.is_rdma() && port.port == target.port()) {
            return carrier(self.boot(machine), target, ());
        }
        let region = Region::anonymous(FRAMES, 0).expect("there is memory");
        rdma_carrier(self.fabric().dialer(((address(machine).ip, 0).into(), target), &region), region)
    }

    /// Starts a load on a machine of its own, and returns its index.
    pub fn add_load(&mut self, config: &LoadConfig) -> Result<usize, Error> {
        config.check()?;
        self.machines += 1;
        let carrier = self.carrier(self.machines, config.target);
        self.loads.push(Generator::new(carrier, config, self.rng.u64(..))?);
        Ok(self.loads.len() - 1)
    }

    /// Commands that the loads have completed.
    pub fn completed(&self) -> u64 {
        self.loads.iter().map(Generator::completed).sum()
    }

    pub fn completed_by(&self, load: usize) -> u64 {
        self.loads[load].completed()
    }

    /// Runs until the loads have completed `commands` more.
    pub fn run(&mut self, commands: u64) -> Result<(), Error> {
        let until = self.completed() + commands;
        while self.completed() < until {
            self.round(SECOND / 100)?;
        }
        Ok(())
    }

    /// Stops a load, which shuts its controller down.
    pub fn stop_load(&mut self, index: usize) -> Result<LoadReport, Error> {
        self.loads[index].stop();
        while !self.loads[index].has_ended() {
            self.round(SECOND / 100)?;
        }
        Ok(self.loads[index].report())
    }
}
