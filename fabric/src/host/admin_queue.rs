//! The admin queue: bytes in, bytes out.

use std::mem;

use shunt_nvme_spec::Command;
use shunt_nvme_spec::opcode::admin;

use super::bringup::Bringup;
use super::connection::Connection;
use super::{Controller, Error, Namespace, Options};
use crate::{HostEvent, Output};

/// One command of the controller's life, and one of the user's.
const DEPTH: usize = 2;

/// After any error, send what has been written and close the connection.
pub struct AdminQueue {
    connection: Connection,
    bringup: Bringup,
    timeout: u64,
    /// When to give up on the ICResp or the acceptance, until it comes.
    init_deadline: Option<u64>,
    init_name: &'static str,
    /// By command id.
    replies: [Vec<u8>; DEPTH],
    question: Option<Question>,
    answer: Option<Result<Vec<u8>, Error>>,
}

struct Question {
    cid: u16,
    name: &'static str,
    deadline: u64,
}

impl AdminQueue {
    pub fn new(options: Options, now: u64, out: &mut impl Output) -> Self {
        Self {
            connection: Connection::new(&options, DEPTH as u16, 0, out),
            init_name: if options.transport == crate::Transport::Tcp {
                "starting NVMe/TCP"
            } else {
                "connecting"
            },
            timeout: options.timeout(),
            init_deadline: Some(now + options.timeout()),
            bringup: Bringup::new(options),
            replies: Default::default(),
            question: None,
            answer: None,
        }
    }

    pub fn receive(&mut self, mut bytes: &[u8], now: u64, out: &mut impl Output) -> Result<(), Error> {
        while let (used, Some(event)) = self.connection.receive(bytes, out) {
            match event {
                HostEvent::Ready => self.init_deadline = None,
                HostEvent::Data { cid, len, .. } => {
                    self.replies[usize::from(cid)].extend_from_slice(&bytes[used - len..used])
                }
                HostEvent::Complete { cid, status, result } => {
                    let reply = mem::take(&mut self.replies[usize::from(cid)]);
                    match self.question.take_if(|question| question.cid == cid) {
                        Some(_) if status.is_success() => self.answer = Some(Ok(reply)),
                        Some(Question { name, .. }) => {
                            self.answer = Some(Err(Error::Failed { step: name, status }))
                        }
                        None => self.bringup.complete(status, result, &reply, now)?,
                    }
                }
                HostEvent::Fatal(fatal) => return Err(fatal.into()),
                HostEvent::DataWanted { .. } => unreachable!("only a login sends data, and in its capsules"),
            }
            bytes = &bytes[used..];
        }
        self.tick(now, out)
    }

    /// When [`tick`](Self::tick) next has work.
    pub fn deadline(&self) -> Option<u64> {
        let question = self.question.as_ref().map(|question| question.deadline);
        self.init_deadline.or(self.bringup.deadline()).into_iter().chain(question).min()
    }

    pub fn tick(&mut self, now: u64, out: &mut impl Output) -> Result<(), Error> {
        if let Some(deadline) = self.init_deadline {
            return if now < deadline { Ok(()) } else { Err(Error::TimedOut(self.init_name)) };
        }
        if let Some(question) = self.question.as_ref().filter(|question| now >= question.deadline) {
            return Err(Error::TimedOut(question.name));
        }
        if let Some((command, data)) = self.bringup.poll_command(now)? {
            self.connection.submit_with(&command, &data, out);
        }
        Ok(())
    }

    /// Sends an Identify or a Get Log Page to a controller that is up, once the last has its answer.
    pub fn ask(&mut self, command: &Command, now: u64, out: &mut impl Output) {
        let name = match command.opcode {
            admin::IDENTIFY => "Identify",
            admin::GET_LOG_PAGE => "Get Log Page",
            _ => panic!("not a question"),
        };
        assert!(self.question.is_none(), "one question at a time");
        let cid = self.connection.submit(command, out).expect("the controller is up").cid;
        self.question = Some(Question { cid, name, deadline: now + self.timeout });
    }

    pub fn answer(&mut self) -> Option<Result<Vec<u8>, Error>> {
        self.answer.take()
    }

    /// From when the controller is ready for I/O queues until it is told to shut down. The namespace is blank
    /// if no I/O queue was asked for.
    pub fn controller(&self) -> Option<(&Controller, &Namespace)> {
        self.bringup.controller()
    }

    /// Starts a shutdown, which flushes, at the next [`tick`](Self::tick). It has no effect until the controller
    /// is up.
    pub fn shut_down(&mut self) {
        self.bringup.shut_down();
    }

    pub(super) fn objection(&self) -> Option<Error> {
        self.bringup.login().objection()
    }

    pub fn is_shut_down(&self) -> bool {
        self.bringup.is_shut_down()
    }
}
