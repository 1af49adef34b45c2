//! The commands that make a connection a queue: Connect, and then those of authentication.

use shunt_nvme_spec::fabrics::{self, Connect};
use shunt_nvme_spec::{Command, Status};

use super::{Error, Options, command, support};
use crate::auth::{Move, Prover};

/// Room for the largest message, as other hosts give.
const RECEIVE_LEN: u32 = 4096;

/// Send [`command`](Self::command), pass its completion to [`complete`](Self::complete), and repeat.
pub struct Login {
    next: (Command, Vec<u8>),
    /// What to call the Connect, until it has succeeded.
    connecting: Option<&'static str>,
    prover: Prover,
    /// An impostor would not ask for authentication, so a host that can check the controller begins unasked.
    insists: bool,
    controller: u16,
}

impl Login {
    /// For a queue of `size` entries.
    pub fn new(options: &Options, controller: u16, qid: u16, size: u16) -> Self {
        let Options { host, subsystem, keys, .. } = options;
        Self {
            next: command::connect(options, controller, qid, size),
            connecting: Some(if qid == 0 { "Connect" } else { "connecting an I/O queue" }),
            prover: Prover::new(host.clone(), subsystem.clone(), keys.clone(), qid),
            insists: !keys.dhchap_ctrl.is_empty() && !subsystem.is_discovery(),
            controller,
        }
    }

    /// With the data that it sends.
    pub fn command(&self) -> (Command, &[u8]) {
        (self.next.0, &self.next.1)
    }

    /// What it is about to tell the controller. Linux's target then hangs up without an answer.
    pub(super) fn objection(&self) -> Option<Error> {
        self.prover.failure().map(Error::from)
    }

    /// Returns the controller's id once the queue is ready for use.
    pub fn complete(&mut self, status: Status, result: u64, data: &[u8]) -> Result<Option<u16>, Error> {
        if !status.is_success() {
            let failed = Error::Failed { step: self.connecting.unwrap_or("authentication"), status };
            return Err(self.objection().unwrap_or(failed));
        }
        if self.connecting.take().is_some() {
            support(result & Connect::CONCATENATE == 0, "it asks for secure channel concatenation")?;
            self.controller = result as u16;
            if result & Connect::AUTHENTICATE == 0 && !self.insists {
                return Ok(Some(self.controller));
            }
        }
        self.next = match self.prover.next_move(data) {
            Move::Send(data) => (command::authentication(fabrics::AUTH_SEND, data.len() as u32), data),
            Move::Receive => (command::authentication(fabrics::AUTH_RECEIVE, RECEIVE_LEN), Vec::new()),
            Move::End(outcome) => {
                return outcome.map(|()| Some(self.controller)).map_err(Error::from);
            }
        };
        Ok(None)
    }
}
