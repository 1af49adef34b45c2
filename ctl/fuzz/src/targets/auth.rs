//! DH-HMAC-CHAP between shunt's two ends, through a wire that changes what it likes. Neither end is convinced
//! by one that lacks the key.

use shunt_fabric::auth::Group;
use shunt_fabric::host::{Login, Options, command};
use shunt_fabric::keys::{DhchapKey, Hash, HostKeys};
use shunt_fabric::target::{Action, Config, Origin, Port, QueueKey, Request, Subsystem, Target};
use shunt_nvme_spec::fabrics::{ANY_CONTROLLER, Connect};
use shunt_nvme_spec::{Command, Status};
use zerocopy::IntoBytes;

use crate::input::{Input, bit};

const QUEUE: QueueKey = QueueKey(1);
/// Bits of the first byte. Above them are the hash, and whether there is a group.
const MUTUAL: u8 = 0;
const HOST_HAS_KEY: u8 = 1;
const CONTROLLER_HAS_KEY: u8 = 2;
/// Bits of a step.
const PATCH_SENT: u8 = 0;
const REPLACE_SENT: u8 = 1;
const PATCH_RECEIVED: u8 = 2;
const REPLACE_RECEIVED: u8 = 3;
const PATCH_COMMAND: u8 = 4;
/// The host does not hear the answer, and sends the same again.
const REPEAT: u8 = 5;
const BUSY: u8 = 6;

fn keys(host: u8, controller: Option<u8>) -> HostKeys {
    let key = |seed| DhchapKey { secret: vec![seed; 32].into(), transform: Some(Hash::Sha256) };
    HostKeys {
        dhchap: vec![key(host)],
        dhchap_ctrl: Vec::from_iter(controller.map(key)),
        ..HostKeys::default()
    }
}

fn target(options: &Options, setup: u8) -> Target {
    let keys = HostKeys {
        dhchap_hash: Hash::from_id(setup >> 3 & 3),
        dhchap_group: (!bit(setup, 5)).then_some(Group::Null),
        ..keys(1, Some(if bit(setup, CONTROLLER_HAS_KEY) { 2 } else { 3 }))
    };
    let subsystem = Subsystem {
        number: 0,
        nqn: options.subsystem.clone(),
        serial: "fuzz".into(),
        allow_any_host: false,
        hosts: vec![options.host.clone()],
        host_keys: [(options.host.clone(), keys)].into(),
        namespaces: Vec::new(),
        ports: None,
        ana: Vec::new(),
        controller_ids: None,
    };
    let Origin { local: address, transport, .. } = origin();
    let ports = [(0, Port { address, owns_address: false, transport, tls: false })].into();
    Target::new(Config { ports, subsystems: vec![subsystem], ..Config::default() }).unwrap()
}

fn origin() -> Origin {
    Origin {
        port: 0,
        local: ([192, 0, 2, 1], 4420).into(),
        peer: [192, 0, 2, 2].into(),
        discovery_only: false,
        transport: shunt_fabric::Transport::Tcp.into(),
    }
}

/// The one answer, and whether the queue was bound.
fn run_command(
    target: &mut Target,
    command: &Command,
    data: &[u8],
    is_busy: bool,
) -> (Status, u64, Vec<u8>, bool) {
    let reply_len = if data.is_empty() { command.data.length.get() % 8192 } else { 0 };
    target.command(Request { queue: QUEUE, origin: origin(), tag: 0, command, data, reply_len }, 0);
    while let Some(job) = target.poll_job() {
        target.job_done(job.ticket, (!is_busy).then(|| job.run()), 0);
    }
    let (mut answer, mut is_bound) = (None, false);
    while let Some(action) = target.poll_action() {
        match action {
            Action::Complete { status, result, data, .. } => {
                assert!(!status.is_success() || data.len() == reply_len as usize);
                assert!(answer.replace((status, result, data)).is_none());
            }
            Action::Bind { .. } => is_bound = true,
            _ => {}
        }
    }
    let (status, result, data) = answer.expect("every command is answered");
    (status, result, data, is_bound)
}

fn alter(input: &mut Input, bytes: &mut Vec<u8>, patches: bool, replaces: bool) {
    if replaces {
        *bytes = input.chunk().to_vec();
    }
    if patches && !bytes.is_empty() {
        // The rest of a buffer is padding.
        let len = bytes.len().min(512);
        input.patch(&mut bytes[..len]);
    }
}

/// Returns how many transactions came to a verdict.
pub fn run(bytes: &[u8]) -> usize {
    let mut input = Input(bytes);
    let setup = input.byte();
    let names = ["nqn.2026-12.a:host", "nqn.2026-12.a:db"].map(|name| name.parse().unwrap());
    let [host, subsystem] = names;
    let keys = keys(if bit(setup, HOST_HAS_KEY) { 1 } else { 4 }, bit(setup, MUTUAL).then_some(2));
    let options = Options { keys, ..Options::new(host, [1; 16], subsystem) };
    let mut target = target(&options, setup);
    let (connect, data) = command::connect(&options, ANY_CONTROLLER, 0, 32);
    assert_eq!(run_command(&mut target, &connect, &data, false).1, Connect::AUTHENTICATE | 1);
    let begin = || {
        let mut login = Login::new(&options, ANY_CONTROLLER, 0, 32);
        login.complete(Status::SUCCESS, Connect::AUTHENTICATE, &[]).unwrap();
        login
    };
    let (mut login, mut verdicts) = (begin(), 0);
    while let Some(step) = input.step() {
        let (mut command, mut data) = (login.command().0, login.command().1.to_vec());
        if !data.is_empty() {
            alter(&mut input, &mut data, bit(step, PATCH_SENT), bit(step, REPLACE_SENT));
            command.cdw11.set(data.len() as u32);
        }
        if bit(step, PATCH_COMMAND) {
            // Other opcodes may be outstanding for good, and a Connect may name another subsystem.
            input.patch(&mut command.as_mut_bytes()[5..]);
        }
        let (status, result, mut data, is_bound) = run_command(&mut target, &command, &data, bit(step, BUSY));
        assert!(!is_bound || bit(setup, HOST_HAS_KEY));
        alter(&mut input, &mut data, bit(step, PATCH_RECEIVED), bit(step, REPLACE_RECEIVED));
        if !bit(step, REPEAT)
            && let Some(outcome) = login.complete(status, result, &data).transpose()
        {
            assert!(outcome.is_err() || !bit(setup, MUTUAL) || bit(setup, CONTROLLER_HAS_KEY));
            (login, verdicts) = (begin(), verdicts + 1);
        }
    }
    target.queue_drained(QUEUE, 0);
    assert_eq!(target.controllers().count(), 0);
    verdicts
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Each step patches nothing in either direction, so that a mutant soon does.
    let step = [1 << PATCH_SENT | 1 << PATCH_RECEIVED, 0, 0];
    let setups = [0b00_0110, 0b00_1111, 0b11_0111, 0b01_1101, 0b10_0011];
    setups.map(|setup| [vec![setup], step.repeat(10)].concat()).into()
}
