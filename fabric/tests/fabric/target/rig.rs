//! A target on a clock that the tests move.

use std::collections::BTreeMap;

use shunt_fabric::host::command;
use shunt_fabric::io::View;
use shunt_fabric::target::{
    Action, Binding, CloseReason, Config, Namespace, Notice, Origin, Port, QueueKey, Request, Reservation,
    Subsystem, Target,
};
use shunt_fabric::{Tag, Transport};
use shunt_nvme_spec::{Command, Status};

use crate::put;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// Allows Alice and Bob. It has namespaces 1 and 5.
pub const DB: &str = "nqn.2026-12.org.example:db";
/// Allows any host. It has namespace 1.
pub const PUBLIC: &str = "nqn.2026-12.org.example:public";
/// Allows no host.
pub const CLOSED: &str = "nqn.2026-12.org.example:closed";
pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub const ALICE: &str = "nqn.2014-08.org.nvmexpress:uuid:0f01fb42-9f7f-4856-b0b3-51e60b8de349";
pub const BOB: &str = "nqn.2026-12.org.example:bob";
pub const STRANGER: &str = "nqn.2026-12.org.example:stranger";

pub const CC: u32 = 0x14;
pub const CSTS: u32 = 0x1c;
pub const DISABLED: u32 = 0x46_0000;
pub const ENABLED: u32 = DISABLED | 1;
pub const SHUT_DOWN: u32 = ENABLED | 1 << 14;
pub const ALL: u32 = u32::MAX;
/// What [`Rig::access`] gives for a namespace that may be read and written.
pub const FULL: Option<[Status; 2]> = Some([Status::SUCCESS; 2]);

pub fn config() -> Config {
    let namespace = |nsid, block_size, identity: u8| Namespace {
        nsid,
        block_size,
        blocks: 2048,
        uuid: [identity; 16],
        nguid: [0x80 | identity; 16],
        volatile_cache: nsid == 1,
        write_units: None,
        handle: identity.into(),
        read_only: false,
        hosts: None,
        ana_group: 1,
        reservation: None,
    };
    let subsystem = |number, nqn: &str, hosts: &[&str], namespaces| Subsystem {
        number,
        ports: None,
        ana: Vec::new(),
        controller_ids: None,
        nqn: nqn.parse().unwrap(),
        serial: "SN-1".into(),
        host_keys: Default::default(),
        allow_any_host: nqn == PUBLIC,
        hosts: hosts.iter().map(|host| host.parse().unwrap()).collect(),
        namespaces,
    };
    let subsystems = vec![
        subsystem(0, DB, &[ALICE, BOB], vec![namespace(5, 4096, 5), namespace(1, 512, 1)]),
        subsystem(1, PUBLIC, &[], vec![namespace(1, 512, 9)]),
        subsystem(2, CLOSED, &[], vec![]),
    ];
    Config { ports: [(0, port("192.0.2.10:4420"))].into(), subsystems, ..Config::default() }
}

/// A namespace of the database.
pub fn namespace(config: &mut Config, nsid: u32) -> &mut Namespace {
    config.subsystems[0].namespaces.iter_mut().find(|namespace| namespace.nsid == nsid).unwrap()
}

pub fn two_ports() -> Config {
    let mut config = config();
    config.ports.insert(1, port("192.0.2.11:4420"));
    config
}

/// On TCP and in the clear, at one of the machine's addresses.
pub fn port(address: &str) -> Port {
    Port {
        address: address.parse().unwrap(),
        owns_address: false,
        transport: Transport::Tcp.into(),
        tls: false,
    }
}

pub fn origin() -> Origin {
    Origin {
        port: 0,
        local: "192.0.2.10:4420".parse().unwrap(),
        peer: [192, 0, 2, 99].into(),
        discovery_only: false,
        transport: Transport::Tcp.into(),
    }
}

/// The fields of a Connect.
#[derive(Clone, Copy, Debug)]
pub struct Connect<'a> {
    pub host: &'a str,
    pub host_id: [u8; 16],
    pub subsystem: &'a str,
    pub controller: u16,
    pub format: u16,
    pub qid: u16,
    /// Entries, less one.
    pub size: u16,
    pub attributes: u8,
    pub keep_alive_ms: u32,
}

impl<'a> Connect<'a> {
    pub const fn admin(host: &'a str, subsystem: &'a str) -> Self {
        let (host_id, controller) = ([0xa1; 16], 0xffff);
        Self {
            host,
            host_id,
            subsystem,
            controller,
            format: 0,
            qid: 0,
            size: 31,
            attributes: 0,
            keep_alive_ms: 0,
        }
    }

    pub fn build(self) -> (Command, Vec<u8>) {
        let mut data = vec![0; 1024];
        put(&mut data, 0, &self.host_id);
        put(&mut data, 16, &self.controller.to_le_bytes());
        put(&mut data, 256, self.subsystem.as_bytes());
        put(&mut data, 512, self.host.as_bytes());
        let command = Command {
            cdw10: (u32::from(self.qid) << 16 | u32::from(self.format)).into(),
            cdw11: (u32::from(self.attributes) << 16 | u32::from(self.size)).into(),
            cdw12: self.keep_alive_ms.into(),
            ..command::new(0x7f, 1, 1024)
        };
        (command, data)
    }
}

pub const ALICE_DB: Connect = Connect::admin(ALICE, DB);

#[derive(Clone, Copy, Debug)]
pub struct Admin<'a> {
    pub queue: QueueKey,
    pub id: u16,
    connect: Connect<'a>,
}

impl<'a> Admin<'a> {
    pub fn io(self, qid: u16) -> Connect<'a> {
        Connect { controller: self.id, qid, size: 127, ..self.connect }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub status: Status,
    pub result: u64,
    pub data: Vec<u8>,
}

impl Answer {
    pub fn result(self) -> Result<u64, Status> {
        if self.status.is_success() { Ok(self.result) } else { Err(self.status) }
    }

    pub fn data(self) -> Result<Vec<u8>, Status> {
        if self.status.is_success() { Ok(self.data) } else { Err(self.status) }
    }
}

/// A command that has been sent.
pub type Pending = (QueueKey, Tag);

pub struct Rig {
    pub target: Target,
    pub now: u64,
    /// Where commands come in.
    pub origin: Origin,
    /// What each new queue proves in a TLS handshake.
    pub credential: Option<shunt_fabric::tls::Credential>,
    pub bindings: BTreeMap<QueueKey, Binding>,
    pub notices: Vec<Notice>,
    /// The last that the target took.
    pub config: Config,
    /// The token and the handle of each drain that has no answer yet.
    pub drains: Vec<(u64, usize)>,
    /// Likewise for saves.
    pub saves: Vec<(u64, [u8; 16], Option<Reservation>)>,
    pub saved: BTreeMap<[u8; 16], Option<Reservation>>,
    pub finished_changes: Vec<u64>,
    provisional: Vec<QueueKey>,
    views: BTreeMap<QueueKey, View>,
    answers: BTreeMap<Pending, Answer>,
    closes: Vec<(QueueKey, CloseReason)>,
    flushes: Vec<(u64, usize)>,
    queues: u64,
    tags: Tag,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(config())
    }

    pub fn with(config: Config) -> Self {
        Self {
            target: Target::new(config.clone()).unwrap(),
            config,
            drains: Vec::new(),
            saves: Vec::new(),
            saved: BTreeMap::new(),
            finished_changes: Vec::new(),
            provisional: Vec::new(),
            views: BTreeMap::new(),
            now: 1000 * SECOND,
            origin: origin(),
            credential: None,
            bindings: BTreeMap::new(),
            notices: Vec::new(),
            answers: BTreeMap::new(),
            closes: Vec::new(),
            flushes: Vec::new(),
            queues: 0,
            tags: 0,
        }
    }

    /// A rig in which Alice has an enabled controller of the database.
    pub fn running() -> (Self, Admin<'static>) {
        let mut rig = Self::new();
        let admin = rig.enabled(ALICE_DB);
        (rig, admin)
    }

    pub fn poll(&mut self) {
        while let Some(action) = self.target.poll_action() {
            match action {
                Action::Complete { queue, tag, status, result, data } => {
                    assert!(status.is_success() || data.is_empty());
                    let has_shape = self.bindings.contains_key(&queue) || self.provisional.contains(&queue);
                    assert!(!status.is_success() || has_shape, "Bind comes first");
                    assert_eq!(self.answers.insert((queue, tag), Answer { status, result, data }), None);
                }
                Action::Bind { queue, binding } => assert_eq!(self.bindings.insert(queue, binding), None),
                Action::Provisional { queue, .. } => self.provisional.push(queue),
                Action::CloseQueue { queue, reason } => self.closes.push((queue, reason)),
                Action::Flush { token, subsystem } => self.flushes.push((token, subsystem)),
                Action::Notice(notice) => self.notices.push(notice),
                Action::View { queue, view } => drop(self.views.insert(queue, view)),
                Action::Drain { token, handle } => self.drains.push((token, handle)),
                Action::Persist { token, uuid, state } => {
                    assert!(self.saves.iter().all(|save| save.1 != uuid), "one save at a time");
                    self.saves.push((token, uuid, state));
                }
                Action::Reconfigured { token } => self.finished_changes.push(token),
            }
        }
    }

    /// The statuses of a read and of a write, if the queue sees the namespace.
    pub fn access(&mut self, queue: QueueKey, nsid: u32) -> Option<[Status; 2]> {
        self.poll();
        self.views[&queue].get(nsid).map(|access| [access.read, access.write])
    }

    /// Answers the drains asked for so far, and returns their handles.
    pub fn finish_drains(&mut self) -> Vec<usize> {
        self.poll();
        let drains = std::mem::take(&mut self.drains);
        drains.iter().for_each(|&(token, _)| self.target.drained(token));
        self.poll();
        drains.into_iter().map(|(_, handle)| handle).collect()
    }

    /// Answers the saves asked for so far, and returns how many there were.
    pub fn finish_saves(&mut self, is_saved: bool) -> usize {
        self.poll();
        let saves = std::mem::take(&mut self.saves);
        for (token, uuid, state) in &saves {
            self.saved.extend(is_saved.then(|| (*uuid, state.clone())));
            self.target.persisted(*token, is_saved);
        }
        self.poll();
        saves.len()
    }

    pub fn settle(&mut self) {
        while self.finish_drains().len() + self.finish_saves(true) > 0 {}
    }

    /// Starts a change, and returns its token.
    #[track_caller]
    pub fn change(&mut self, change: impl FnOnce(&mut Config)) -> u64 {
        change(&mut self.config);
        let token = self.target.reconfigure(self.config.clone(), self.now).unwrap();
        self.poll();
        token
    }

    /// Resizes a namespace of the database.
    pub fn resize(&mut self, nsid: u32, blocks: u64) {
        self.change(|config| namespace(config, nsid).blocks = blocks);
        self.settle();
    }

    /// The queues that the target has closed since the last call.
    pub fn closes(&mut self) -> Vec<(QueueKey, CloseReason)> {
        self.poll();
        std::mem::take(&mut self.closes)
    }

    /// The token and the subsystem of each flush since the last call.
    pub fn flushes(&mut self) -> Vec<(u64, usize)> {
        self.poll();
        std::mem::take(&mut self.flushes)
    }

    pub fn answer(&mut self, pending: Pending) -> Option<Answer> {
        self.poll();
        self.answers.remove(&pending)
    }

    /// Lets time pass, ticking only when the target asks for it.
    pub fn wait(&mut self, time: u64) {
        self.now += time;
        while let Some(deadline) = self.target.deadline().filter(|&deadline| deadline <= self.now) {
            self.target.tick(deadline);
            assert_ne!(self.target.deadline(), Some(deadline));
        }
    }

    pub fn close(&mut self, queue: QueueKey) {
        self.target.queue_closed(queue, self.now);
    }

    pub fn drain(&mut self, queue: QueueKey) {
        self.target.queue_drained(queue, self.now);
    }

    pub fn new_queue(&mut self) -> QueueKey {
        self.queues += 1;
        if let Some(credential) = self.credential.clone() {
            self.target.secured(QueueKey(self.queues), credential);
        }
        QueueKey(self.queues)
    }

    pub fn send(&mut self, queue: QueueKey, command: Command, data: &[u8]) -> Pending {
        self.tags += 1;
        let reply_len = if data.is_empty() { command.data.length.get() } else { 0 };
        let request =
            Request { queue, origin: self.origin, tag: self.tags, command: &command, data, reply_len };
        self.target.command(request, self.now);
        (queue, self.tags)
    }

    #[track_caller]
    pub fn run(&mut self, queue: QueueKey, command: Command) -> Answer {
        let pending = self.send(queue, command, &[]);
        let answer = self.answer(pending).expect("no answer");
        assert!(!answer.status.is_success() || answer.data.len() == command.data.length.get() as usize);
        answer
    }

    /// Sends a Connect on a new queue.
    pub fn dial(&mut self, connect: Connect) -> Pending {
        let (queue, (command, data)) = (self.new_queue(), connect.build());
        self.send(queue, command, &data)
    }

    #[track_caller]
    pub fn refusal(&mut self, connect: Connect) -> (Status, u64) {
        let pending = self.dial(connect);
        let answer = self.answer(pending).expect("the Connect is held");
        assert!(!self.bindings.contains_key(&pending.0));
        (answer.status, answer.result)
    }

    #[track_caller]
    pub fn connect<'a>(&mut self, connect: Connect<'a>) -> Admin<'a> {
        let pending = self.dial(connect);
        let id = self.answer(pending).expect("the Connect is held").result().unwrap();
        Admin { queue: pending.0, id: id.try_into().unwrap(), connect }
    }

    #[track_caller]
    pub fn io_queue(&mut self, admin: Admin, qid: u16) -> QueueKey {
        let connected = self.connect(admin.io(qid));
        assert_eq!(connected.id, admin.id);
        connected.queue
    }

    #[track_caller]
    pub fn enabled<'a>(&mut self, connect: Connect<'a>) -> Admin<'a> {
        let admin = self.connect(connect);
        self.set_cc(admin, ENABLED);
        admin
    }

    #[track_caller]
    pub fn set_cc(&mut self, admin: Admin, value: u32) {
        assert_eq!(self.run(admin.queue, command::set_property(CC, value)).result(), Ok(0));
    }

    #[track_caller]
    pub fn property(&mut self, admin: Admin, offset: u32) -> u64 {
        self.run(admin.queue, command::get_property(offset)).result().unwrap()
    }

    pub fn identify(&mut self, admin: Admin, cns: u8, nsid: u32) -> Result<Vec<u8>, Status> {
        self.run(admin.queue, command::identify(cns, nsid)).data()
    }

    pub fn set_feature(&mut self, admin: Admin, feature: u8, value: u32) -> Result<u64, Status> {
        self.run(admin.queue, command::set_feature(feature, value)).result()
    }

    pub fn log(&mut self, admin: Admin, page: u32, offset: u64, len: u32) -> Result<Vec<u8>, Status> {
        self.run(admin.queue, get_log(page, offset, len)).data()
    }

    pub fn controller_ids(&self) -> Vec<u16> {
        self.target.controllers().map(|controller| controller.id).collect()
    }
}

/// `page` is the low half of dword 10.
pub fn get_log(page: u32, offset: u64, len: u32) -> Command {
    let dwords = len / 4 - 1;
    Command {
        cdw10: (dwords << 16 | page).into(),
        cdw11: (dwords >> 16).into(),
        cdw12: (offset as u32).into(),
        cdw13: ((offset >> 32) as u32).into(),
        ..command::new(0x02, ALL, len)
    }
}

/// A text field without its padding.
pub fn text(field: &[u8], padding: char) -> &str {
    str::from_utf8(field).unwrap().trim_end_matches(padding)
}
