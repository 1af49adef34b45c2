//! One I/O queue's connection, and the requests that wait for it or are on it.

use std::collections::VecDeque;
use std::ops::Range;

use shunt_nvme_spec::Status;
use shunt_nvme_spec::nvm::FUSE_FIRST;
use shunt_nvme_spec::opcode::TO_CONTROLLER;

use super::connection::Connection;
use super::request::{Requests, Slot};
use super::{Buffer, Controller, Error, Failure, Login, Network, Options, Stream};
use crate::capsule::direction;
use crate::rdma::Request;
use crate::{HostEvent, Output};

const ON_THE_WIRE: &str = "the protocol names only commands that were sent";

pub(super) struct IoQueue {
    pub connection: usize,
    protocol: Connection,
    /// Until it has succeeded, with what its command has returned so far.
    login: Option<Box<(Login, Vec<u8>)>>,
    pub waiting: VecDeque<Slot>,
    /// Commands whose data has been asked for.
    owed: VecDeque<u16>,
    /// By command id: the request, and when it was sent.
    sent: Vec<Option<(Slot, u64)>>,
    vacant: usize,
    max_in_capsule: u32,
    /// It is among the queues that have something to send.
    pub listed: bool,
}

impl IoQueue {
    pub fn open(
        qid: u16,
        options: &Options,
        controller: &Controller,
        now: u64,
        net: &mut dyn Network,
    ) -> Result<Self, Error> {
        let depth = options.depth.min(controller.max_depth);
        let connection = net.open(now, Request { qid, size: depth + 1, controller: controller.id })?;
        let protocol =
            Connection::new(options, depth, controller.max_in_capsule, &mut Stream(net, connection));
        Ok(Self {
            connection,
            protocol,
            login: Some(Box::new((Login::new(options, controller.id, qid, depth + 1), Vec::new()))),
            waiting: VecDeque::new(),
            owed: VecDeque::new(),
            sent: vec![None; depth.into()],
            vacant: depth.into(),
            max_in_capsule: controller.max_in_capsule,
            listed: false,
        })
    }

    pub fn objection(&self) -> Option<Error> {
        self.login.as_ref()?.0.objection()
    }

    pub fn is_connected(&self) -> bool {
        self.login.is_none()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.waiting.is_empty() && self.owed.is_empty())
    }

    /// Each request that the target has, and since when.
    pub fn sent(&self) -> impl Iterator<Item = (Slot, u64)> {
        self.sent.iter().flatten().copied()
    }

    #[inline]
    pub fn receive<B: Buffer>(
        &mut self,
        mut bytes: &[u8],
        requests: &mut Requests<B>,
        net: &mut dyn Network,
    ) -> Result<(), Error> {
        let out = &mut Stream(net, self.connection);
        while let (used, Some(event)) = self.protocol.receive(bytes, out) {
            match event {
                HostEvent::Data { cid, offset, len } => match self.sent[usize::from(cid)] {
                    Some((slot, _)) => {
                        requests.get(slot).buffer.store(offset as usize, &bytes[used - len..used])
                    }
                    None => self.login.as_mut().expect(ON_THE_WIRE).1.extend(&bytes[used - len..used]),
                },
                HostEvent::Complete { cid, status, result } => match self.sent[usize::from(cid)].take() {
                    Some((slot, _)) => self.complete(slot, status, result, requests),
                    None => self.go_on_with_login(status, result, out)?,
                },
                HostEvent::DataWanted { cid } => self.owed.push_back(cid),
                HostEvent::Ready => self.submit_login(out),
                HostEvent::Fatal(fatal) => return Err(fatal.into()),
            }
            bytes = &bytes[used..];
        }
        Ok(())
    }

    #[cold]
    fn submit_login(&mut self, out: &mut impl Output) {
        if let Some((login, _)) = self.login.as_deref() {
            let (command, data) = login.command();
            self.protocol.submit_with(&command, data, out);
        }
    }

    #[cold]
    fn go_on_with_login(&mut self, status: Status, result: u64, out: &mut impl Output) -> Result<(), Error> {
        let (login, data) = self.login.as_deref_mut().expect(ON_THE_WIRE);
        if login.complete(status, result, &std::mem::take(data))?.is_some() {
            self.login = None;
        }
        self.submit_login(out);
        Ok(())
    }

    #[inline]
    fn complete<B>(&mut self, slot: Slot, status: Status, result: u64, requests: &mut Requests<B>) {
        self.vacant += 1;
        if status.is_success() {
            requests.finish(slot, Ok(result));
        } else if status.code() == Status::TRANSIENT_TRANSPORT_ERROR
            && !status.has_dnr()
            && requests.may_send(slot)
        {
            self.waiting.push_back(slot);
        } else {
            requests.finish(slot, Err(Failure::Status(status)));
        }
    }

    /// Sends the data that is owed, and then the commands that the target has room for. Returns false if the
    /// network had no memory for all of that.
    #[inline]
    pub fn send<B: Buffer>(&mut self, now: u64, requests: &mut Requests<B>, net: &mut dyn Network) -> bool {
        while let Some(&cid) = self.owed.front() {
            // The target may have failed the command since it asked.
            if let Some((slot, _)) = self.sent[usize::from(cid)] {
                let payload = requests.get(slot).payload();
                if !net.has_room(self.connection, payload.len()) {
                    return false;
                }
                while let Some(range) = self.protocol.begin_data(cid, &mut Stream(net, self.connection)) {
                    self.send_payload(payload, range, net);
                }
            }
            self.owed.pop_front();
        }
        while let Some(&slot) = self.waiting.front() {
            let command = &requests.get(slot).prepared.command;
            // Nothing may come between the halves of a fused pair.
            let count = if command.flags & FUSE_FIRST == 0 { 1 } else { self.sent.len().min(2) };
            if self.vacant < count {
                break;
            }
            let len = command.data.length.get();
            let carries_data = direction(command) == TO_CONTROLLER && len <= self.max_in_capsule;
            // On RDMA any command's data needs memory that the target can reach.
            if (carries_data || matches!(self.protocol, Connection::Rdma(_)))
                && !net.has_room(self.connection, count * len as usize)
            {
                return false;
            }
            (0..count).for_each(|_| self.send_next(now, requests, net));
        }
        true
    }

    #[inline]
    fn send_next<B: Buffer>(&mut self, now: u64, requests: &mut Requests<B>, net: &mut dyn Network) {
        let slot = self.waiting.pop_front().expect("a pair waits together");
        let request = requests.get(slot);
        let submitted = self.protocol.submit(&request.prepared.command, &mut Stream(net, self.connection));
        let submitted = submitted.expect("an id is vacant");
        request.sends += 1;
        self.vacant -= 1;
        self.sent[usize::from(submitted.cid)] = Some((slot, now));
        if submitted.in_capsule {
            self.send_payload(request.payload(), 0..request.payload().len(), net);
        }
    }

    #[inline]
    fn send_payload(&mut self, payload: &[u8], range: Range<usize>, net: &mut dyn Network) {
        let bytes = &payload[range];
        net.write_payload(self.connection, bytes);
        self.protocol.end_data(bytes, &mut Stream(net, self.connection));
    }
}
