//! One core's end of an interface.

use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::bpf::Attachment;
use super::receiver::{Queue, Receiver};
use super::sender::Sender;
use super::socket::SendRings;
use crate::link::{Link, LinkInfo, Part};
use crate::{Mac, Nanos, Pool, Share};

/// What one core needs to make its [`XdpLink`].
pub struct XdpSeed {
    pub(super) attachments: Arc<[Attachment]>,
    pub(super) info: LinkInfo,
    pub(super) zero_copy: bool,
    pub(super) share: Share,
    /// The indices of the share's frames in the region.
    pub(super) frames: Range<usize>,
    /// The interface, and any backup.
    pub(super) nics: Vec<NicSeed>,
    pub(super) active: usize,
}

/// One core's part of one NIC.
pub(super) struct NicSeed {
    pub(super) mac: Mac,
    pub(super) queues: Vec<Queue>,
    pub(super) ring: SendRings,
}

/// Its deadline asks for a `flush`, and `dropped` costs a system call for each queue.
pub struct XdpLink {
    _attachments: Arc<[Attachment]>,
    info: LinkInfo,
    receiver: Receiver,
    sender: Sender,
    active: usize,
    /// The other NIC of a pair.
    standby: Option<Box<(Mac, Sender)>>,
}

impl XdpLink {
    /// Makes the core's pool, and starts to receive. The frames that the kernel has are lost with the link.
    pub fn new(mut seed: XdpSeed) -> Self {
        let pool = Pool::new(seed.share);
        let sender = |ring| Sender::new(ring, pool.region().iova(), seed.zero_copy, seed.info);
        let NicSeed { mac, queues, ring } = seed.nics.swap_remove(seed.active);
        let other = seed.nics.pop().map(|nic| (Box::new((nic.mac, sender(nic.ring))), nic.queues));
        let (standby, other_queues) = other.unzip();
        let queues = [queues, other_queues.unwrap_or_default()];
        Self {
            _attachments: seed.attachments,
            info: LinkInfo { mac, ..seed.info },
            sender: sender(ring),
            // Where the kernel copies, busy polling was measured to gain nothing for its system calls.
            receiver: Receiver::new(pool, queues, seed.frames, seed.zero_copy),
            active: seed.active,
            standby,
        }
    }
}

impl Link for XdpLink {
    #[inline]
    fn info(&self) -> LinkInfo {
        self.info
    }

    #[inline]
    fn pool(&self) -> &Pool {
        self.receiver.pool()
    }

    #[inline]
    fn receive(&mut self, _now: Nanos, parts: &mut Vec<Part>) {
        self.receiver.receive(parts);
    }

    /// In copy mode the kernel takes a fresh page for each.
    fn pays_by_the_part(&self) -> bool {
        !self.sender.is_zero_copy()
    }

    fn depth(&self) -> usize {
        self.receiver.depth()
    }

    #[inline]
    fn room(&self) -> usize {
        self.sender.room()
    }

    #[inline]
    fn send(&mut self, part: Part) {
        assert!(self.pool().shares_region_with(&part.buf));
        self.sender.send(part);
    }

    #[inline]
    fn flush(&mut self, now: Nanos) -> bool {
        let busy = self.sender.flush(now);
        // If the pool ran dry, the core must not go to sleep on a fill ring that it could top up by now.
        self.receiver.refill();
        busy
    }

    fn use_nic(&mut self, now: Nanos, nic: usize) {
        if let Some((mac, sender)) = self.standby.as_deref_mut() {
            if mem::replace(&mut self.active, nic) != nic {
                mem::swap(mac, &mut self.info.mac);
                mem::swap(sender, &mut self.sender);
                self.receiver.swap_nics();
            }
            // What a NIC could not send may name its address, so it must go before we announce the other's.
            sender.flush_all(now);
        }
        self.receiver.wake_drivers();
    }

    fn deadline(&self) -> Option<Nanos> {
        self.sender.deadline()
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.receiver.sockets()
    }

    fn dropped(&self) -> u64 {
        self.receiver.count(|queue| queue.rx_dropped + queue.rx_ring_full)
    }

    fn ring_full(&self) -> u64 {
        self.receiver.count(|queue| queue.rx_ring_full)
    }
}
