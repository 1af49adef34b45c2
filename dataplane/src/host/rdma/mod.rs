//! RDMA, as the network of a host. Data is copied to and from memory that is registered once.

mod arena;
mod memory;
mod wire;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use shunt_fabric::host::{Error, Network};
use shunt_fabric::rdma::Request;
use shunt_fabric::{Fatal, Transport};
use shunt_netstack::{FRAME_SIZE, MILLISECOND, Nanos, Region};
use shunt_nvme_spec::{Command, Completion as Response, Status};
use zerocopy::{FromBytes, IntoBytes};

pub(crate) use self::memory::FRAMES;
use self::memory::Memory;
use self::wire::{RESPONSE, Wire};
use super::carrier::{Carrier, Recipient};
use crate::rdma::dialer::Dialer;
use crate::rdma::verbs::{Batch, Completion, Failure};

const POLL_BATCH: usize = 32;
/// Asking the connection manager takes a system call, so a busy host does it only this often.
const NEWS_PAUSE: Nanos = MILLISECOND;

struct OverRdma<D> {
    /// By connection. They are dropped before the dialer, and that before the memory.
    wires: Vec<Option<Wire>>,
    dialer: D,
    memory: Memory,
    batch: Batch,
    completions: [Completion; POLL_BATCH],
    /// What has gone wrong outside `deliver`.
    failed: Vec<(usize, Error)>,
    next_news: Nanos,
}

/// The region has [`FRAMES`], and is the dialer's.
pub(crate) fn rdma_carrier(dialer: impl Dialer + 'static, region: Arc<Region>) -> Box<dyn Carrier> {
    Box::new(OverRdma {
        wires: Vec::new(),
        dialer,
        memory: Memory::new(region),
        batch: Batch::default(),
        completions: [Completion::default(); POLL_BATCH],
        failed: Vec::new(),
        next_news: 0,
    })
}

fn no_memory() -> Error {
    Error::Setup(
        "the queues need more memory than a host registers for RDMA: use fewer, or shorter ones".into(),
    )
}

fn lost(failure: Failure) -> Error {
    if failure == Failure::FLUSHED { Error::Closed } else { Error::Connection(failure.to_string()) }
}

impl<D: Dialer> OverRdma<D> {
    fn take_news(&mut self, now: Nanos, to: &mut dyn Recipient) -> bool {
        let mut is_busy = false;
        while let Some((connection, outcome)) = self.dialer.next() {
            is_busy = true;
            match (outcome, &mut self.wires[connection]) {
                (Ok(mut line), Some(wire)) => {
                    let acceptance = std::mem::take(&mut line.acceptance);
                    wire.line = Some(line);
                    to.receive(connection, &acceptance, now, self);
                }
                (Ok(_), None) => {}
                (Err(error), _) => {
                    // The last responses may have come just before the end.
                    while self.poll(connection, now, to) {}
                    to.closed(connection, error, now, self);
                }
            }
        }
        is_busy
    }

    #[inline]
    fn poll(&mut self, connection: usize, now: Nanos, to: &mut dyn Recipient) -> bool {
        let Some(Wire { line: Some(line), .. }) = &mut self.wires[connection] else { return false };
        let count = line.receiver.poll(&mut self.completions);
        for position in 0..count {
            let (completion, Some(wire)) = (self.completions[position], &mut self.wires[connection]) else {
                break;
            };
            if let Some(failure) = completion.failure() {
                to.closed(connection, lost(failure), now, self);
            } else if let Some(response) = wire.on_completion(completion, &self.memory) {
                if completion.len as usize == RESPONSE {
                    self.on_response(connection, &response, now, to);
                } else {
                    to.closed(
                        connection,
                        Fatal::Capsule("a response has the wrong length").into(),
                        now,
                        self,
                    );
                }
            }
        }
        count > 0
    }

    #[inline]
    #[allow(unsafe_code)]
    fn on_response(&mut self, connection: usize, response: &Response, now: Nanos, to: &mut dyn Recipient) {
        // Taken first, as the id may be used again as soon as the command has ended.
        let data = self.wires[connection].as_mut().and_then(|wire| wire.take_data(response.id.get()));
        to.receive(connection, response.as_bytes(), now, self);
        let Some(data) = data else { return };
        if data.is_read && Status::from_wire(response.status.get()).is_success() {
            // SAFETY: the bytes are given back only below, and a recipient copies them.
            to.receive(connection, unsafe { self.memory.lend(&data.bytes) }, now, self);
        }
        self.memory.give_back(data.bytes);
    }
}

impl<D: Dialer> Network for OverRdma<D> {
    fn open(&mut self, _: Nanos, queue: Request) -> Result<usize, Error> {
        let wire = Wire::new(queue.size.into(), queue.qid == 0, &mut self.memory).ok_or_else(no_memory)?;
        let connection = self.wires.iter().position(Option::is_none).unwrap_or(self.wires.len());
        self.wires.resize_with(self.wires.len().max(connection + 1), || None);
        self.wires[connection] = Some(wire);
        self.dialer.dial(connection, queue).map(|()| connection).inspect_err(|_| self.close(connection))
    }

    fn close(&mut self, connection: usize) {
        self.dialer.hang_up(connection);
        self.failed.retain(|(failed, _)| *failed != connection);
        self.wires[connection].take().into_iter().for_each(|wire| wire.end(&mut self.memory));
    }

    fn last_words(&mut self, now: Nanos) {
        self.transmit(now);
    }

    /// A command, or else all the data of the one before.
    fn write(&mut self, connection: usize, bytes: &[u8]) {
        let wire = self.wires[connection].as_mut().expect("it is open");
        if let Some(start) = wire.filling.take() {
            self.memory.write(start, bytes);
        } else if self.failed.is_empty() {
            let command = Command::read_from_bytes(bytes).expect("no data is due");
            if wire.queue(command, &mut self.memory).is_none() {
                self.failed.push((connection, no_memory()));
            }
        }
    }

    /// With a frame to spare, as each half of a fused pair has its own.
    fn has_room(&self, _: usize, len: usize) -> bool {
        self.memory.io.has_room(len + FRAME_SIZE)
    }

    fn write_payload(&mut self, connection: usize, payload: &[u8]) {
        self.write(connection, payload);
    }
}

impl<D: Dialer> Carrier for OverRdma<D> {
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn deliver(&mut self, now: Nanos, to: &mut dyn Recipient) -> bool {
        let mut is_busy = false;
        while let Some((connection, error)) = self.failed.pop() {
            to.closed(connection, error, now, self);
            is_busy = true;
        }
        for connection in 0..self.wires.len() {
            is_busy |= self.poll(connection, now, to);
        }
        if now >= self.next_news {
            self.next_news = now + NEWS_PAUSE;
            is_busy |= self.take_news(now, to);
        }
        is_busy
    }

    fn transmit(&mut self, _: Nanos) -> bool {
        let mut is_busy = false;
        for (connection, wire) in self.wires.iter_mut().enumerate() {
            match wire.as_mut().map(|wire| wire.post(&mut self.batch, &self.memory)) {
                Some(Err(_)) => self.failed.push((connection, lost(Failure::NOT_POSTED))),
                outcome => is_busy |= matches!(outcome, Some(Ok(true))),
            }
        }
        is_busy || !self.failed.is_empty()
    }

    fn deadline(&self) -> Option<Nanos> {
        self.wires.iter().flatten().any(|wire| wire.line.is_none()).then_some(self.next_news)
    }

    fn doze(&mut self) -> bool {
        self.next_news = 0;
        let lines = self.wires.iter_mut().flatten().filter_map(|wire| wire.line.as_mut());
        lines.map(|line| line.receiver.doze()).filter(|may_sleep| !may_sleep).count() == 0
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        let lines = self.wires.iter().flatten().filter_map(|wire| wire.line.as_ref());
        lines.filter_map(|line| line.receiver.waker()).chain(self.dialer.waker()).collect()
    }
}
