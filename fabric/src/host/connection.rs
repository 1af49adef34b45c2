//! A queue's protocol, on either transport.

use std::ops::Range;

use shunt_nvme_spec::Command;

use super::Options;
use crate::rdma::HostQueue;
use crate::tcp::{Digest, HostConnection};
use crate::{HostEvent, Output, Submitted, Transport};

pub(super) enum Connection {
    Tcp(HostConnection),
    Rdma(HostQueue),
}

impl Connection {
    pub fn new(options: &Options, depth: u16, max_in_capsule: u32, out: &mut impl Output) -> Self {
        match options.transport {
            Transport::Tcp => {
                let mut tcp = HostConnection::new(options.digests, depth, out);
                tcp.set_max_in_capsule(max_in_capsule);
                Self::Tcp(tcp)
            }
            Transport::Rdma => Self::Rdma(HostQueue::new(depth, max_in_capsule)),
        }
    }

    #[inline]
    pub fn submit(&mut self, command: &Command, out: &mut impl Output) -> Option<Submitted> {
        match self {
            Self::Tcp(tcp) => tcp.submit(command, out),
            Self::Rdma(rdma) => rdma.submit(command, out),
        }
    }

    /// With a copy of `data`, if that goes at once, as a Connect's always does.
    pub fn submit_with(&mut self, command: &Command, data: &[u8], out: &mut impl Output) {
        if self.submit(command, out).is_some_and(|submitted| submitted.in_capsule) {
            out.write(data);
            self.end_data(data, out);
        }
    }

    /// The part of a command's data to send next, if the target has asked for any.
    #[inline]
    pub fn begin_data(&mut self, cid: u16, out: &mut impl Output) -> Option<Range<usize>> {
        if let Self::Tcp(tcp) = self { tcp.begin_data(cid, out) } else { None }
    }

    #[inline]
    pub fn end_data(&mut self, data: &[u8], out: &mut impl Output) {
        if let Self::Tcp(tcp) = self
            && tcp.data_digest()
        {
            tcp.end_data(Digest::of(data), out);
        }
    }

    #[inline]
    pub fn receive(&mut self, bytes: &[u8], out: &mut impl Output) -> (usize, Option<HostEvent>) {
        match self {
            Self::Tcp(tcp) => tcp.receive(bytes, out),
            Self::Rdma(rdma) => rdma.receive(bytes),
        }
    }
}
