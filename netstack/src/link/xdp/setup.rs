//! The steps of taking an interface: the checks, the program, the sockets, and each core's part.

use std::io;
use std::sync::Arc;

use super::bpf::Attachment;
use super::driver::{self, Driver};
use super::features::Feature;
use super::filter::{Filter, MAX_ADDRESSES};
use super::link::NicSeed;
use super::offload::{self, Checksums};
use super::receiver::Queue;
use super::socket::{Memory, RECEIVE_RING, Rings, SEND_RING};
use super::{Nic, XdpError, XdpOptions, XdpSeed, privilege};
use crate::link::{LinkInfo, RECEIVE_OFFSET};

/// A core's queues share one ring's worth of frames to receive into, but each has at least this many.
const MIN_QUEUE_FRAMES: usize = 512;
/// The most parts to a packet that the kernel copies: a head, and fewer than `MAX_SKB_FRAGS` fragments.
const COPY_PARTS: usize = 16;
/// The offloads that merge received packets.
const MERGING: [&str; 2] = ["rx-lro", "rx-gro-hw"];

/// NICs that have passed every check, and that nothing has been done to.
pub(super) struct Setup<'a> {
    pub(super) options: &'a XdpOptions,
    pub(super) members: Vec<Member>,
    /// The best that every NIC has.
    pub(super) checksums: Checksums,
}

pub(super) struct Member {
    pub(super) nic: Nic,
    driver: Driver,
    pub(super) filter: Filter,
}

pub(super) struct Sockets {
    /// By NIC, and then by queue.
    rings: Vec<Vec<Rings>>,
    pub(super) memory: Memory,
    max_parts: usize,
}

/// How many of a NIC's queues a core serves, and the frames that each has.
fn queues_of(core: usize, cores: usize, nic: &Nic) -> (usize, usize) {
    let queues = (nic.queues - core).div_ceil(cores);
    (queues, (RECEIVE_RING / queues).max(MIN_QUEUE_FRAMES))
}

pub(super) fn link_frames<'a>(core: usize, cores: usize, nics: impl Iterator<Item = &'a Nic>) -> usize {
    nics.map(|nic| queues_of(core, cores, nic)).map(|(queues, each)| queues * each + SEND_RING).sum()
}

fn total_frames<'a>(options: &XdpOptions, nics: impl Iterator<Item = &'a Nic> + Clone) -> usize {
    let share = |core| link_frames(core, options.cores, nics.clone()) + options.frames_per_core;
    (0..options.cores).map(share).sum()
}

impl Member {
    /// Attaches in the driver, or else says why not.
    pub(super) fn attach(&mut self) -> Result<(Attachment, Option<String>), XdpError> {
        let attached = match self.attach_in_driver() {
            Ok(attachment) => (attachment, None),
            Err(refusal) => {
                // Another program may have come since the check.
                Driver::vacant(&self.nic)?;
                let failed = XdpError::during(format!("attach an XDP program to {}", self.nic.name));
                let attachment = self.filter.attach(&self.nic, false).map_err(failed)?;
                (attachment, Some(driver::explain_refusal(&self.nic, &refusal)))
            }
        };
        // virtio-net adds queues for a program, and receives on them too. mlx5 names no features while it merges.
        self.nic.count_queues();
        self.driver = Driver::query(&self.nic)?;
        Ok(attached)
    }

    /// Several drivers refuse while the NIC merges packets. Generic mode would turn that off too, and for good.
    fn attach_in_driver(&self) -> io::Result<Attachment> {
        let name = &self.nic.name;
        self.filter.attach(&self.nic, true).or_else(|refusal| {
            let turn_off = |feature: &&str| {
                matches!(Feature::find_on(name, feature), Ok(Some(found)) if found.set(name, false).is_ok())
            };
            let turned_off: Vec<_> = MERGING.into_iter().filter(turn_off).collect();
            if turned_off.is_empty() {
                return Err(refusal);
            }
            tracing::info!("turned {} off on {name}, as XDP needs", turned_off.join(" and "));
            self.filter.attach(&self.nic, true)
        })
    }
}

impl<'a> Setup<'a> {
    pub(super) fn new(options: &'a XdpOptions) -> Result<Self, XdpError> {
        assert!(options.cores > 0);
        if options.addresses.len() > MAX_ADDRESSES {
            return Err(XdpError::TooManyAddresses);
        }
        let ids = [&options.interface].into_iter().chain(&options.backup);
        let nics = ids.map(Nic::find).collect::<Result<Vec<_>, _>>()?;
        if let [nic, backup] = &nics[..] {
            nic.check_backup(backup)?;
        }
        for nic in &nics {
            nic.check_not_stacked()?;
            nic.check_cores(options.cores)?;
            options.addresses.iter().try_for_each(|&address| nic.check_address(address))?;
        }
        privilege::check(Memory::size(total_frames(options, nics.iter())))?;
        let offload = nics.iter().all(|nic| offload::driver_has_it(nic.index));
        let checksums = if offload { Checksums::Nic } else { Checksums::Software };
        let member = |nic| Ok(Member { driver: Driver::vacant(&nic)?, filter: Filter::load(&nic)?, nic });
        Ok(Self { options, checksums, members: nics.into_iter().map(member).collect::<Result<_, _>>()? })
    }

    fn nics(&self) -> impl Iterator<Item = &Nic> + Clone {
        self.members.iter().map(|member| &member.nic)
    }

    /// Each try has memory of its own, as the first socket fixes a UMEM's mode.
    fn bind(
        &self,
        zero_copy: bool,
        max_parts: usize,
    ) -> Result<Result<Sockets, (&Nic, io::Error)>, XdpError> {
        // In zero-copy mode a driver may take the bytes before any part for metadata, and those before a gathered
        // one are data.
        let checksums = if zero_copy && max_parts > 1 { Checksums::Software } else { self.checksums };
        let offsets =
            self.members.iter().filter(|_| zero_copy).map(|member| member.driver.zero_copy_offset());
        let (frames, offset) =
            (total_frames(self.options, self.nics()), offsets.min().unwrap_or(RECEIVE_OFFSET));
        let mut memory = Memory::new(frames, self.options.iova, offset, checksums)?;
        let bind = |nic| memory.bind(nic, zero_copy, max_parts > 1).map_err(|error| (nic, error));
        match self.nics().map(bind).collect::<Result<_, _>>() {
            Err((nic, error)) if error.kind() == io::ErrorKind::ResourceBusy => {
                Err(XdpError::QueueTaken(nic.name.clone()))
            }
            result => Ok(result.map(|rings| Sockets { rings, memory, max_parts })),
        }
    }

    /// The inner error says why a driver cannot.
    pub(super) fn bind_zero_copy(&self) -> Result<Result<Sockets, String>, XdpError> {
        let why_not = |Member { nic, driver, .. }: &Member| driver.why_not_zero_copy(&nic.name, nic.mtu);
        if let Some(reason) = self.members.iter().find_map(why_not) {
            return Ok(Err(reason));
        }
        // A NIC that gathers does so at any MTU, which spares a copy of what a drive has read.
        let parts = self.members.iter().map(|member| member.driver.zero_copy_parts).min().unwrap_or(1);
        // But where packets fit a frame, most are sent in place, and then only the sum touches their data.
        let prefers_offload = self.checksums != Checksums::Software && !self.members[0].nic.is_jumbo();
        let parts = if prefers_offload { 1 } else { parts };
        let refusal =
            |(nic, error): (&Nic, _)| format!("the driver of {} refuses zero-copy AF_XDP: {error}", nic.name);
        Ok(self.bind(true, parts)?.map_err(refusal))
    }

    pub(super) fn bind_copy(&self) -> Result<Sockets, XdpError> {
        // The kernel takes a page for each further part, so gathering is only for packets that need it.
        let max_parts = if self.members[0].nic.is_jumbo() { COPY_PARTS } else { 1 };
        self.bind(false, max_parts)?.map_err(|(nic, error)| match error.raw_os_error() {
            Some(libc::EINVAL) if nic.is_jumbo() => XdpError::Mtu { name: nic.name.clone(), mtu: nic.mtu },
            _ => XdpError::during(format!("bind an AF_XDP socket to {}", nic.name))(error),
        })
    }

    /// Deals the frames and the queues out to the cores.
    pub(super) fn deal(
        &self,
        sockets: &mut Sockets,
        attachments: &Arc<[Attachment]>,
        zero_copy: bool,
        active: usize,
    ) -> Result<Vec<XdpSeed>, XdpError> {
        let (cores, max_parts) = (self.options.cores, sockets.max_parts);
        let (checksum_offload, mut dealt) = (sockets.memory.takes_requests, 0);
        let seed = |core| {
            let (Nic { mac, mtu, .. }, frames) =
                (&self.members[0].nic, link_frames(core, cores, self.nics()));
            let share = frames + self.options.frames_per_core;
            dealt += share;
            XdpSeed {
                attachments: Arc::clone(attachments),
                info: LinkInfo { mac: *mac, mtu: *mtu, max_parts, checksum_offload, frames },
                zero_copy,
                share: sockets.memory.region.share(share),
                frames: dealt - share..dealt,
                nics: Vec::new(),
                active,
            }
        };
        let mut seeds: Vec<_> = (0..cores).map(seed).collect();
        for (Member { nic, filter, .. }, rings) in self.members.iter().zip(sockets.rings.drain(..)) {
            let deal_queue = |(index, rings): (usize, Rings)| {
                filter.set_socket(index, rings.receive.socket())?;
                let core = index % cores;
                let queue = Queue::new(rings.fill, rings.receive, queues_of(core, cores, nic).1, zero_copy);
                let nics = &mut seeds[core].nics;
                if core == index {
                    nics.push(NicSeed { mac: nic.mac, queues: Vec::new(), ring: rings.sending });
                }
                nics.last_mut().expect("a core's own queue comes first").queues.push(queue);
                io::Result::Ok(())
            };
            let dealt = rings.into_iter().enumerate().try_for_each(deal_queue);
            dealt.map_err(XdpError::during(format!("set up the queues of {}", nic.name)))?;
        }
        Ok(seeds)
    }
}
