//! The host, joined to a server in memory.

use std::collections::BTreeMap;

use shunt_fabric::HostEvent;
use shunt_fabric::host::{AdminQueue, Controller, Error, Options, command};
use shunt_fabric::tcp::{Digest, Digests, HostConnection};
use shunt_nvme_spec::{Command, Status};

use super::server::Server;

pub struct Client {
    pub server: Server,
    pub admin: AdminQueue,
    pub now: u64,
    options: Options,
    /// Both streams are cut into pieces of this length.
    piece: usize,
    index: usize,
    out: Vec<u8>,
}

pub struct IoQueue {
    pub index: usize,
    /// What is yet to reach the server.
    pub out: Vec<u8>,
    connection: HostConnection,
    /// By command id: the command's place in its batch, and its buffer.
    commands: BTreeMap<u16, (usize, Vec<u8>)>,
    done: BTreeMap<usize, Result<Vec<u8>, Status>>,
}

impl Client {
    pub fn connect(options: Options, digests: Digests, piece: usize) -> Result<Self, Error> {
        let (mut server, mut out) = (Server::new(), Vec::new());
        let options = Options { digests, ..options };
        let admin = AdminQueue::new(options.clone(), 0, &mut out);
        let mut client = Self { index: server.accept(), server, admin, now: 0, options, piece, out };
        client.wait(0)?;
        Ok(client)
    }

    pub fn controller(&self) -> Controller {
        self.admin.controller().expect("the controller is not up").0.clone()
    }

    /// Runs the admin queue for `time`, from deadline to deadline.
    pub fn wait(&mut self, time: u64) -> Result<(), Error> {
        let end = self.now + time;
        loop {
            self.server.tick(self.now);
            self.admin.tick(self.now, &mut self.out)?;
            while !self.out.is_empty() {
                let reply =
                    self.server.exchange(self.index, &std::mem::take(&mut self.out), self.piece, self.now);
                reply
                    .chunks(self.piece)
                    .try_for_each(|bytes| self.admin.receive(bytes, self.now, &mut self.out))?;
            }
            if self.now == end {
                return Ok(());
            }
            self.now = [self.admin.deadline(), self.server.target.deadline()]
                .into_iter()
                .flatten()
                .fold(end, u64::min);
        }
    }

    pub fn io_queue(&mut self, qid: u16) -> IoQueue {
        let (controller, mut out) = (self.controller(), Vec::new());
        let connection = HostConnection::new(self.options.digests, controller.max_depth, &mut out);
        let (commands, done) = Default::default();
        let mut queue = IoQueue { index: self.server.accept(), out, connection, commands, done };
        self.finish(&mut queue);
        let (connect, data) = command::connect(&self.options, controller.id, qid, controller.max_depth + 1);
        self.run(&mut queue, connect, &data).unwrap();
        queue.connection.set_max_in_capsule(controller.max_in_capsule);
        queue
    }

    pub fn run(&mut self, queue: &mut IoQueue, command: Command, data: &[u8]) -> Result<Vec<u8>, Status> {
        queue.submit(command, data);
        self.finish(queue).pop().expect("no answer")
    }

    /// Exchanges bytes until none is left. Returns each command's buffer or its failure, as they were submitted.
    pub fn finish(&mut self, queue: &mut IoQueue) -> Vec<Result<Vec<u8>, Status>> {
        while !queue.out.is_empty() {
            let reply =
                self.server.exchange(queue.index, &std::mem::take(&mut queue.out), self.piece, self.now);
            reply.chunks(self.piece).for_each(|bytes| queue.receive(bytes));
        }
        std::mem::take(&mut queue.done).into_values().collect()
    }
}

impl IoQueue {
    pub fn submit(&mut self, command: Command, data: &[u8]) {
        let submitted =
            self.connection.submit_with(&command, data, &mut self.out).expect("the queue is full");
        self.commands.insert(submitted.cid, (self.commands.len(), data.to_vec()));
    }

    fn receive(&mut self, mut bytes: &[u8]) {
        while let (used, Some(event)) = self.connection.receive(bytes, &mut self.out) {
            match event {
                HostEvent::Data { cid, len, .. } => {
                    self.commands.get_mut(&cid).unwrap().1.extend(&bytes[used - len..used])
                }
                HostEvent::DataWanted { cid } => self.send_data(cid),
                HostEvent::Complete { cid, status, .. } => {
                    let (place, buffer) = self.commands.remove(&cid).unwrap();
                    self.done.insert(place, if status.is_success() { Ok(buffer) } else { Err(status) });
                }
                HostEvent::Ready | HostEvent::Fatal(_) => {}
            }
            bytes = &bytes[used..];
        }
    }

    fn send_data(&mut self, cid: u16) {
        while let Some(range) = self.connection.begin_data(cid, &mut self.out) {
            let data = &self.commands[&cid].1[range];
            self.out.extend(data);
            self.connection.end_data(Digest::of(data), &mut self.out);
        }
    }
}
