//! From a drive in any state to a [`Controller`]: reset, enable, identify, create queues.

use std::ops::ControlFlow;
use std::sync::Arc;

use shunt_nvme_spec::identify::{self, cns};
use shunt_nvme_spec::registers::{Cap, Vs, offset};
use shunt_nvme_spec::{Command, Status};
use zerocopy::little_endian::U32;

use crate::admin::{self, Admin, Reply, Wait};
use crate::{
    Addressing, Controller, Device, DriveInfo, Error, MAX_TRANSFER, Namespace, PAGE_SIZE, QueuePair, Queues,
    SECOND,
};

const ADMIN_TIMEOUT: u64 = 60 * SECOND;
/// One page of the active list.
const MAX_NAMESPACES: usize = identify::SIZE / 4;

/// What is being waited for.
#[derive(Clone, Copy)]
enum Stage {
    Start,
    /// An earlier owner's enable: clearing CC.EN before CSTS.RDY follows it is undefined.
    Settled,
    Disabled,
    Enabled,
    Reply(Request),
    Done,
}

#[derive(Clone, Copy)]
enum Request {
    Controller,
    Limits,
    NamespaceList,
    Namespace(u32),
    QueueCount,
    CompletionQueue,
    SubmissionQueue,
}

/// A drive on its way up. No step blocks, and every wait has a limit.
pub struct BringUp {
    controller: Controller,
    queues: Queues,
    stage: Stage,
    wait: Wait,
    /// Namespaces still to identify, the next one last: all that there can be, unless the drive lists them.
    unidentified: Vec<u32>,
}

impl BringUp {
    pub fn new(device: Arc<dyn Device>, queues: Queues) -> Result<Self, Error> {
        device.status()?;
        let cap = Cap(device.read_wide(offset::CAP));
        if !cap.nvm_command_set() {
            return Err(Error::Unsupported("it lacks the NVM command set".into()));
        }
        if cap.mpsmin() != 0 {
            let page = PAGE_SIZE << cap.mpsmin();
            return Err(Error::Unsupported(format!(
                "its smallest memory page is {page} bytes, not {PAGE_SIZE}"
            )));
        }
        if queues.pairs > Queues::MAX_PAIRS {
            return Err(Error::TooFewQueues { wanted: queues.pairs, granted: Queues::MAX_PAIRS.into() });
        }
        let mqes = if cap.mqes() == 0 { device.quirks().least_mqes } else { cap.mqes() };
        let controller = Controller {
            admin: Admin::new(device, cap)?,
            info: DriveInfo::default(),
            namespaces: Vec::new(),
            unclaimed: Vec::new(),
            created_pairs: 0,
            inquiry: None,
        };
        Ok(Self {
            controller,
            queues: Queues { depth: queues.depth.min(mqes).min(Queues::MAX_DEPTH), ..queues },
            stage: Stage::Start,
            wait: Wait { action: "start", since: 0, limit: 0 },
            unidentified: Vec::new(),
        })
    }

    /// Goes as far as it can without waiting. After an error the drive is left disabled.
    pub fn step(mut self, now: u64) -> Result<ControlFlow<Controller, Self>, Error> {
        while self.advance(now)? {}
        Ok(match self.stage {
            Stage::Done => ControlFlow::Break(self.controller),
            _ => ControlFlow::Continue(self),
        })
    }

    /// Whether it reached another stage.
    fn advance(&mut self, now: u64) -> Result<bool, Error> {
        let admin = &mut self.controller.admin;
        match self.stage {
            Stage::Start => self.await_ready(Stage::Settled, "settle", now),
            Stage::Settled => {
                let status = admin.device().status()?;
                let starting = admin.configuration().enabled() && !status.ready() && !status.fatal();
                if starting && self.wait.check(now).is_ok() {
                    return Ok(false);
                }
                (self.stage, self.wait) = (Stage::Disabled, admin.reset(now));
            }
            Stage::Disabled if now < self.wait.since => return Ok(false),
            Stage::Disabled => {
                // The reset also clears a fatal status, which must not be mistaken for a new one.
                let status = admin.device().status()?;
                if status.ready() || status.fatal() {
                    self.wait.check(now).map_err(|late| if status.fatal() { Error::Fatal } else { late })?;
                    return Ok(false);
                }
                admin.enable()?;
                self.await_ready(Stage::Enabled, "become ready", now);
            }
            Stage::Enabled => {
                if !admin.device().healthy_status()?.ready() {
                    return self.wait.check(now).map(|()| false);
                }
                // The admin queue cannot be created without an interrupt, only masked.
                admin.device().write(offset::INTMS, 1);
                self.send(Request::Controller, now);
            }
            Stage::Reply(request) => {
                let Some(reply) = admin.poll(self.wait, now)? else { return Ok(false) };
                match self.accept(request, reply)? {
                    Some(next) => self.send(next, now),
                    None => self.stage = Stage::Done,
                }
            }
            Stage::Done => return Ok(false),
        }
        Ok(true)
    }

    fn await_ready(&mut self, stage: Stage, action: &'static str, now: u64) {
        self.stage = stage;
        self.wait = Wait { action, since: now, limit: self.controller.admin.ready_limit() };
    }

    fn send(&mut self, request: Request, now: u64) {
        let (action, command) = self.command(request);
        self.controller.admin.submit(command);
        self.stage = Stage::Reply(request);
        self.wait = Wait { action, since: now, limit: ADMIN_TIMEOUT };
    }

    fn command(&self, request: Request) -> (&'static str, Command) {
        let Controller { admin, unclaimed, created_pairs, .. } = &self.controller;
        let (id, ring) = (created_pairs + 1, || unclaimed[usize::from(*created_pairs)].ring());
        match request {
            Request::Controller => ("identify itself", admin.identify(cns::CONTROLLER, 0)),
            Request::Limits => ("state its limits", admin.identify(cns::COMMAND_SET_CONTROLLER, 0)),
            Request::NamespaceList => ("list its namespaces", admin.identify(cns::ACTIVE_NAMESPACES, 0)),
            Request::Namespace(nsid) => ("identify a namespace", admin.identify(cns::NAMESPACE, nsid)),
            Request::QueueCount => ("set the number of queues", admin::set_queue_count(self.queues.pairs)),
            Request::CompletionQueue => {
                ("create a completion queue", admin::create_completion_queue(id, ring()))
            }
            Request::SubmissionQueue => {
                ("create a submission queue", admin::create_submission_queue(id, ring()))
            }
        }
    }

    /// Takes in a reply, and says what to ask next.
    fn accept(&mut self, request: Request, reply: Reply) -> Result<Option<Request>, Error> {
        if !reply.status.is_success() {
            return self.accept_failure(request, reply.status);
        }
        let Controller { admin, info, namespaces, created_pairs, .. } = &mut self.controller;
        Ok(match request {
            Request::Controller => self.accept_identity(),
            Request::Limits => {
                info.apply_limits(&admin.identified());
                Some(Request::NamespaceList)
            }
            Request::NamespaceList => {
                let list: [U32; MAX_NAMESPACES] = admin.identified();
                self.unidentified =
                    list.iter().map(|nsid| nsid.get()).take_while(|&nsid| nsid != 0).collect();
                self.unidentified.reverse();
                self.next_namespace()
            }
            Request::Namespace(nsid) => {
                namespaces.extend(Namespace::new(nsid, &admin.identified()));
                self.next_namespace()
            }
            Request::QueueCount => {
                self.allocate_queues((reply.result & 0xffff).min(reply.result >> 16) + 1)?;
                Some(Request::CompletionQueue)
            }
            Request::CompletionQueue => Some(Request::SubmissionQueue),
            Request::SubmissionQueue => {
                *created_pairs += 1;
                (*created_pairs < self.queues.pairs).then_some(Request::CompletionQueue)
            }
        })
    }

    fn accept_failure(&mut self, request: Request, status: Status) -> Result<Option<Request>, Error> {
        match request {
            // Optional before version 2.0.
            Request::Limits => Ok(Some(Request::NamespaceList)),
            // Some drives lack the list, whatever their version says.
            Request::NamespaceList if status.has_dnr() || status.code() == Status::INVALID_FIELD => {
                Ok(self.next_namespace())
            }
            // One of another command set, or out of order, does not take the rest with it.
            Request::Namespace(nsid) => {
                tracing::warn!(
                    "drive {} does not identify namespace {nsid}: {status}",
                    self.controller.info.serial
                );
                Ok(self.next_namespace())
            }
            _ => Err(Error::Refused { action: self.wait.action, status }),
        }
    }

    fn accept_identity(&mut self) -> Option<Request> {
        let admin = &self.controller.admin;
        let (version, id) = (Vs(admin.device().read(offset::VS)), admin.identified());
        self.controller.info = DriveInfo::new(version, &id, admin.device().quirks());
        self.unidentified = (1..=id.nn.get().min(MAX_NAMESPACES as u32)).rev().collect();
        if !self.queues.sgl {
            self.controller.info.addressing = Addressing::Prp;
        }
        // Older drives decode too few bits of CNS, and would answer with another structure.
        if version >= Vs::new(1, 3, 0) {
            Some(Request::Limits)
        } else if version >= Vs::new(1, 1, 0) {
            Some(Request::NamespaceList)
        } else {
            self.next_namespace()
        }
    }

    fn next_namespace(&mut self) -> Option<Request> {
        self.unidentified
            .pop()
            .map(Request::Namespace)
            .or((self.queues.pairs > 0).then_some(Request::QueueCount))
    }

    fn allocate_queues(&mut self, granted: u32) -> Result<(), Error> {
        let Controller { admin, info, unclaimed, .. } = &mut self.controller;
        let Queues { pairs, depth, .. } = self.queues;
        if granted < pairs.into() {
            return Err(Error::TooFewQueues { wanted: pairs, granted });
        }
        let needed = MAX_TRANSFER / info.max_transfer;
        if u32::from(depth) < needed {
            return Err(Error::Unsupported(format!(
                "a queue holds {depth} commands, and one transfer takes {needed}"
            )));
        }
        for id in 1..=pairs {
            unclaimed.push(QueuePair::new(admin, info, id, depth)?);
        }
        Ok(())
    }
}
