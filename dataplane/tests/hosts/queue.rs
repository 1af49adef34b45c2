//! A scripted host's end of one connection.

use std::collections::BTreeMap;

use shunt_fabric::tcp::{Digest, Digests, HostConnection};
use shunt_fabric::{Fatal, HostEvent};
use shunt_netstack::ConnId;
use shunt_nvme_spec::{Command, Status};

/// More than any queue holds, so that a test can overfill one.
const DEPTH: u16 = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub status: Status,
    pub result: u64,
    pub data: Vec<u8>,
}

struct Pending {
    number: usize,
    /// What is to be sent, or what has been received.
    data: Vec<u8>,
}

pub struct Queue<Id = ConnId> {
    pub machine: usize,
    pub id: Id,
    pub protocol: HostConnection,
    /// Sent in the next round.
    pub out: Vec<u8>,
    /// By the order in which the commands were submitted.
    pub answers: BTreeMap<usize, Answer>,
    pub is_ready: bool,
    pub has_ended: bool,
    pub fatal: Option<Fatal>,
    /// R2Ts received.
    pub asked: usize,
    /// Bytes, of any PDU.
    pub received: usize,
    pub withholds_data: bool,
    pub spoils_digests: bool,
    pending: BTreeMap<u16, Pending>,
    submitted: usize,
}

impl<Id> Queue<Id> {
    pub fn new(machine: usize, id: Id, digests: bool) -> Self {
        let mut out = Vec::new();
        let mut protocol = HostConnection::new(Digests { header: digests, data: digests }, DEPTH, &mut out);
        protocol.set_max_in_capsule(8192);
        Self {
            machine,
            id,
            protocol,
            out,
            answers: BTreeMap::new(),
            is_ready: false,
            has_ended: false,
            fatal: None,
            asked: 0,
            received: 0,
            withholds_data: false,
            spoils_digests: false,
            pending: BTreeMap::new(),
            submitted: 0,
        }
    }

    pub fn outstanding(&self) -> usize {
        self.pending.len()
    }

    /// Returns the number of its answer.
    pub fn submit(&mut self, command: Command, data: &[u8]) -> usize {
        let submitted = self.protocol.submit(&command, &mut self.out).expect("the queue has room");
        self.submitted += 1;
        self.pending.insert(submitted.cid, Pending { number: self.submitted, data: data.to_vec() });
        if submitted.in_capsule {
            self.send_data(data);
        }
        self.submitted
    }

    fn send_data(&mut self, data: &[u8]) {
        self.out.extend(data);
        let digest = if self.spoils_digests { Digest::of(b"other data") } else { Digest::of(data) };
        self.protocol.end_data(digest, &mut self.out);
    }

    pub fn receive(&mut self, mut bytes: &[u8]) {
        self.received += bytes.len();
        while let (used, Some(event)) = self.protocol.receive(bytes, &mut self.out) {
            match event {
                HostEvent::Ready => self.is_ready = true,
                HostEvent::DataWanted { cid } => {
                    self.asked += 1;
                    while !self.withholds_data
                        && let Some(range) = self.protocol.begin_data(cid, &mut self.out)
                    {
                        let mut data = self.pending[&cid].data.clone();
                        data.resize(range.end, 0);
                        self.send_data(&data[range]);
                    }
                }
                HostEvent::Data { cid, len, .. } => {
                    self.pending.get_mut(&cid).unwrap().data.extend(&bytes[used - len..used])
                }
                HostEvent::Complete { cid, status, result } => {
                    let Pending { number, data } = self.pending.remove(&cid).unwrap();
                    self.answers.insert(number, Answer { status, result, data });
                }
                HostEvent::Fatal(fatal) => self.fatal = Some(fatal),
            }
            bytes = &bytes[used..];
        }
    }
}
