//! Where completions come, and where receives wait.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use super::abi::{self, Opaque, functions};
use super::{Domain, QueuePair, done, made, without_blocking};
use crate::rdma::verbs::{Completion, ReceiveRequest, Receiver};

/// A completion queue, and on a target its shared receive queue.
pub(in crate::rdma) struct Queues {
    pub(super) domain: Arc<Domain>,
    channel: NonNull<abi::CompletionChannel>,
    /// Null until they are made.
    pub(super) cq: *mut Opaque,
    pub(super) srq: *mut Opaque,
    pub(super) receives: u32,
}

// SAFETY: as for a domain.
unsafe impl Send for Queues {}
// SAFETY: as above.
unsafe impl Sync for Queues {}

impl Queues {
    /// With `shared`, it has a queue of that many receives. Otherwise each queue pair has its own.
    pub fn new(domain: &Arc<Domain>, completions: u32, receives: u32, shared: bool) -> io::Result<Arc<Self>> {
        let (calls, context) = (functions(), domain.device.0.as_ptr());
        // SAFETY: each is made from what is alive, and is then kept and destroyed by the result.
        unsafe {
            let channel = made((calls.ibv_create_comp_channel)(context))?;
            let mut queues = Self {
                domain: Arc::clone(domain),
                channel,
                cq: ptr::null_mut(),
                srq: ptr::null_mut(),
                receives,
            };
            without_blocking(channel.as_ref().fd)?;
            let cq =
                (calls.ibv_create_cq)(context, completions as c_int, ptr::null_mut(), channel.as_ptr(), 0);
            queues.cq = made(cq)?.as_ptr();
            if shared {
                let mut attributes =
                    abi::SrqAttributes { context: 0, max_wr: receives, max_sge: 2, limit: 0 };
                queues.srq = made((calls.ibv_create_srq)(domain.pd.as_ptr(), &raw mut attributes))?.as_ptr();
            }
            Ok(Arc::new(queues))
        }
    }

    /// For the one thread that polls it. Without a shared queue, its receives go to `pair`.
    pub fn receiver(self: &Arc<Self>, pair: Option<&Arc<QueuePair>>) -> Box<dyn Receiver> {
        Box::new(Poller { pair: pair.cloned(), queues: Arc::clone(self), is_armed: false })
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: its queue pairs have kept it until now, and its events have been acknowledged.
        unsafe {
            NonNull::new(self.srq).map(|srq| (functions().ibv_destroy_srq)(srq.as_ptr()));
            NonNull::new(self.cq).map(|cq| (functions().ibv_destroy_cq)(cq.as_ptr()));
            (functions().ibv_destroy_comp_channel)(self.channel.as_ptr());
        }
    }
}

struct Poller {
    pair: Option<Arc<QueuePair>>,
    queues: Arc<Queues>,
    is_armed: bool,
}

impl Receiver for Poller {
    fn shape(&self) -> (usize, u32) {
        (self.queues.receives as usize, self.queues.domain.keys().0)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> usize {
        let poll = self.queues.domain.device.context().poll_cq;
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe { poll(self.queues.cq, completions.len() as c_int, completions.as_mut_ptr()) };
        // A queue that fails also raises an alarm.
        count.max(0) as usize
    }

    unsafe fn post(&mut self, first: *const ReceiveRequest) -> io::Result<()> {
        let context = self.queues.domain.device.context();
        let (post, queue) = match &self.pair {
            Some(pair) => (context.post_recv, pair.id.fields().qp.cast()),
            None => (context.post_srq_recv.expect("it has made the queue"), self.queues.srq),
        };
        // SAFETY: the queue is alive, and the caller answers for the rest.
        done(unsafe { post(queue, first, &mut ptr::null()) })
    }

    fn doze(&mut self) -> bool {
        let (calls, Queues { channel, cq, domain, .. }) = (functions(), &*self.queues);
        // SAFETY: the channel has only this queue, and does not block.
        unsafe {
            while (calls.ibv_get_cq_event)(channel.as_ptr(), &mut ptr::null_mut(), &mut ptr::null_mut()) == 0
            {
                (calls.ibv_ack_cq_events)(*cq, 1);
                self.is_armed = false;
            }
            if !self.is_armed {
                (domain.device.context().req_notify_cq)(*cq, 0);
            }
        }
        mem::replace(&mut self.is_armed, true)
    }

    fn waker(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open for as long as the channel.
        Some(unsafe { BorrowedFd::borrow_raw(self.queues.channel.as_ref().fd) })
    }
}
