//! Questions to a running drive, on its admin queue. Asking never waits: ask again until there is an answer.

use shunt_nvme_spec::identify::cns;
use shunt_nvme_spec::log;

use crate::admin::{self, Wait};
use crate::{Controller, Error, Namespace, SECOND};

const TIMEOUT: u64 = 5 * SECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Question {
    Health,
    Namespace(u32),
    Abort { queue: u16, id: u16 },
}

/// The command that the drive holds. It keeps the admin queue's page, however late it is.
#[derive(Clone, Copy)]
pub(crate) struct Inquiry {
    question: Question,
    wait: Wait,
    /// Its asker has been told that it timed out, so the answer will be stale.
    abandoned: bool,
}

impl Controller {
    /// The drive's SMART / health log, once it has come.
    pub fn poll_health(&mut self, now: u64) -> Result<Option<log::Health>, Error> {
        Ok(self.inquire(Question::Health, now)?.then(|| self.admin.identified()))
    }

    /// A namespace as the drive describes it now, once that has come.
    pub fn poll_namespace(&mut self, nsid: u32, now: u64) -> Result<Option<Namespace>, Error> {
        if !self.inquire(Question::Namespace(nsid), now)? {
            return Ok(None);
        }
        Namespace::new(nsid, &self.admin.identified()).ok_or(Error::NoSuchNamespace(nsid))?.usable().map(Some)
    }

    /// Asks the drive to abort a command of the `pair`th queue pair, from 0, and returns whether it has
    /// answered. The command keeps its memory until it completes, which the drive need not make it do.
    pub fn poll_abort(&mut self, pair: u16, id: u16, now: u64) -> Result<bool, Error> {
        self.inquire(Question::Abort { queue: pair + 1, id }, now)
    }

    /// Whether the answer is in the admin queue's page.
    fn inquire(&mut self, question: Question, now: u64) -> Result<bool, Error> {
        loop {
            let inquiry = self.inquiry.get_or_insert_with(|| {
                let (action, command) = match question {
                    Question::Health => ("report its health", self.admin.health_log()),
                    Question::Abort { queue, id } => ("abort a command", admin::abort(queue, id)),
                    Question::Namespace(nsid) => {
                        ("identify a namespace", self.admin.identify(cns::NAMESPACE, nsid))
                    }
                };
                self.admin.submit(command);
                Inquiry { question, wait: Wait { action, since: now, limit: TIMEOUT }, abandoned: false }
            });
            let reply = self.admin.poll(inquiry.wait, now).inspect_err(|_| inquiry.abandoned = true)?;
            let Some(reply) = reply else { return Ok(false) };
            let (action, is_ours) = (inquiry.wait.action, inquiry.question == question && !inquiry.abandoned);
            self.inquiry = None;
            match reply.status {
                _ if !is_ours => {}
                status if status.is_success() => return Ok(true),
                status => return Err(Error::Refused { action, status }),
            }
        }
    }
}
