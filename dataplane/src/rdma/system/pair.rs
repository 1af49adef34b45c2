//! A queue pair, made to fit its device.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, mem, ptr};

use super::abi::{self, functions};
use super::{Id, Queues, done};
use crate::rdma::verbs::{Limits, MAX_PIECES, Pair, SendRequest};

/// The vendors whose providers can send with invalidation: Mellanox, Intel, Chelsio, QLogic, Huawei and soft-RoCE.
const INVALIDATING_VENDORS: [u32; 6] = [0x02c9, 0x8086, 0x1425, 0x1077, 0x19e5, 0xff_ffff];

/// The flag speaks only for the kernel's driver: Broadcom's has it, and its provider posts an invalid opcode. A host
/// that gets a plain response invalidates its key itself.
fn can_invalidate(vendor: u32, flags: u32) -> bool {
    flags & abi::MEM_MGT_EXTENSIONS != 0 && INVALIDATING_VENDORS.contains(&vendor)
}

/// What a queue pair is made for.
pub(in crate::rdma) struct PairShape {
    /// Its alarms have it.
    pub token: u64,
    pub depth: u32,
    /// In a request.
    pub pieces: usize,
    /// Bytes that it would like to send inline.
    pub inline: u32,
    /// How many READs the peer takes at once.
    pub peer_reads: u8,
}

/// Dropping the last reference destroys it, which ends its DMA.
pub(in crate::rdma) struct QueuePair {
    pub id: Arc<Id>,
    pub limits: Limits,
    queues: Arc<Queues>,
}

impl QueuePair {
    pub fn new(id: &Arc<Id>, queues: &Arc<Queues>, shape: &PairShape) -> io::Result<Arc<Self>> {
        let (domain, own_receives) = (&queues.domain, u32::from(queues.srq.is_null()));
        let device = &domain.attributes;
        let most_pieces = shape.pieces.min(MAX_PIECES).min(device.max_sge.max(1) as usize);
        let make = |pieces: usize, inline| {
            let mut attributes = abi::PairAttributes {
                context: shape.token,
                send_cq: queues.cq,
                recv_cq: queues.cq,
                srq: queues.srq,
                max_send_wr: shape.depth,
                max_recv_wr: own_receives * queues.receives,
                max_send_sge: pieces as u32,
                max_recv_sge: own_receives,
                max_inline_data: inline,
                kind: abi::RELIABLE_CONNECTED,
                signals_all: 0,
            };
            // SAFETY: all are alive, and the result keeps them so.
            done(unsafe {
                (functions().rdma_create_qp)(id.raw.as_ptr(), domain.pd.as_ptr(), &raw mut attributes)
            })
            .map(|()| (pieces, inline))
        };
        // No device tells how much it takes inline, and some take fewer pieces in a send queue than they state.
        let (pieces, inline) = make(most_pieces, shape.inline)
            .or_else(|_| make(most_pieces, 0))
            .or_else(|_| make(most_pieces.min(2), 0))?;
        let limits = Limits {
            key: domain.keys().0,
            depth: shape.depth,
            reads: u32::from(shape.peer_reads).min(device.max_qp_init_rd_atom.max(1) as u32),
            read_pieces: if domain.device.is_iwarp() {
                1
            } else {
                pieces.min(device.max_sge_rd.max(1) as usize)
            },
            write_pieces: pieces,
            inline,
            can_invalidate: can_invalidate(device.vendor, device.flags),
        };
        Ok(Arc::new(Self { id: Arc::clone(id), limits, queues: Arc::clone(queues) }))
    }

    pub fn number(&self) -> u32 {
        // SAFETY: it is alive.
        unsafe { (*self.id.fields().qp).number }
    }

    /// For the one thread that posts to it.
    pub fn sender(self: &Arc<Self>) -> Box<dyn Pair> {
        let post = self.queues.domain.device.context().post_send;
        Box::new(Sender { post, qp: self.id.fields().qp.expose_provenance(), _pair: Arc::clone(self) })
    }

    /// A peer that finds no receive tries again after 0.12 ms, and not the 655 ms that the connection manager sets.
    pub fn shorten_pauses(&self) {
        self.change(abi::CHANGE_RNR_TIMER, |change| change.min_rnr_timer = 7);
    }

    /// Tells the peer, and has all work flushed.
    pub fn hang_up(&self) {
        self.id.disconnect();
        self.change(abi::CHANGE_STATE, |change| change.state = abi::STATE_ERROR);
    }

    /// A device may refuse, at no cost but time.
    fn change(&self, mask: c_int, set: impl FnOnce(&mut abi::PairChange)) {
        // SAFETY: the structure is all numbers, and the queue pair is alive.
        unsafe {
            let mut change = mem::zeroed();
            set(&mut change);
            (functions().ibv_modify_qp)(self.id.fields().qp, &raw mut change, mask);
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to it.
        unsafe { (functions().rdma_destroy_qp)(self.id.raw.as_ptr()) }
    }
}

struct Sender {
    post: abi::Post<SendRequest>,
    qp: usize,
    _pair: Arc<QueuePair>,
}

impl Pair for Sender {
    unsafe fn post(&mut self, first: *const SendRequest) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and the caller answers for the rest.
        done(unsafe { (self.post)(ptr::with_exposed_provenance_mut(self.qp), first, &mut ptr::null()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_invalidates_only_where_the_driver_and_the_provider_both_can() {
        let (mellanox, broadcom) = (0x02c9, 0x14e4);
        assert!(can_invalidate(mellanox, abi::MEM_MGT_EXTENSIONS));
        assert!(!can_invalidate(mellanox, !abi::MEM_MGT_EXTENSIONS));
        assert!(!can_invalidate(broadcom, abi::MEM_MGT_EXTENSIONS));
    }
}
