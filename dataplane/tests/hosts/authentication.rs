//! DH-HMAC-CHAP through the whole target: who gets in, and that each refusal is counted and logged.

use shunt_dataplane::host::{self, Link};
use shunt_dataplane::sim::SimHost;
use shunt_dataplane::{Target, sim};
use shunt_fabric::auth::{Failure, Group};
use shunt_fabric::host::{Error, Login, Op, Options};
use shunt_fabric::keys::{DhchapKey, Hash, HostKeys};
use shunt_fabric::tcp::Digests;
use shunt_netstack::{MILLISECOND, SECOND};
use shunt_nvme_spec::fabrics::{ANY_CONTROLLER, Connect};
use shunt_nvme_spec::{Command, Status, opcode};

use crate::loopback;
use crate::rig::{ENABLED, Host, QueueId, Rig, Session, pattern, read, write, zeros};

fn key(seed: u8) -> DhchapKey {
    DhchapKey { secret: vec![seed; 48].into(), transform: Hash::from_id(seed % 4) }
}

fn keys(host: &[u8], controller: &[u8]) -> HostKeys {
    let [dhchap, dhchap_ctrl] = [host, controller].map(|seeds| seeds.iter().copied().map(key).collect());
    HostKeys { dhchap, dhchap_ctrl, ..HostKeys::default() }
}

/// The subsystem still allows any host.
fn begin_giving(rig: &mut Rig, host: &Host, keys: HostKeys) {
    let mut config = rig.world.config().clone();
    config.subsystems[0].hosts.retain(|listed| *listed != host.options.host);
    config.subsystems[0].hosts.push(host.options.host.clone());
    config.subsystems[0].host_keys.insert(host.options.host.clone(), keys);
    rig.world.apply(&config).unwrap();
}

fn give(rig: &mut Rig, host: &Host, keys: HostKeys) {
    begin_giving(rig, host, keys);
    rig.until(|rig| rig.world.has_settled().unwrap());
}

fn keyed_host(rig: &mut Rig, keys: HostKeys) -> Host {
    let host = holding(&rig.host(), keys.clone());
    give(rig, &host, keys);
    host
}

fn holding(host: &Host, keys: HostKeys) -> Host {
    Host { options: Options { keys, ..host.options.clone() }, ..host.clone() }
}

/// Also returns all that it sent.
fn converse(rig: &mut Rig, queue: QueueId, mut login: Login) -> (Result<u16, Error>, Vec<Vec<u8>>) {
    let mut sent = Vec::new();
    loop {
        let (command, data) = login.command();
        sent.push(data.to_vec());
        let number = rig[queue].submit(command, data);
        let answer = rig.answer(queue, number);
        if let Some(outcome) = login.complete(answer.status, answer.result, &answer.data).transpose() {
            return (outcome, sent);
        }
    }
}

fn log_in(rig: &mut Rig, host: &Host, controller: u16, qid: u16) -> (QueueId, Result<u16, Error>) {
    let queue = rig.open(host);
    (queue, converse(rig, queue, Login::new(&host.options, controller, qid, 128)).0)
}

fn authenticate_again(rig: &mut Rig, host: &Host, queue: QueueId) {
    let mut login = Login::new(&host.options, 0, 0, 128);
    login.complete(Status::SUCCESS, Connect::AUTHENTICATE, &[]).unwrap();
    converse(rig, queue, login).0.unwrap();
}

fn session(rig: &mut Rig, host: &Host) -> Session {
    let (admin, controller) = log_in(rig, host, ANY_CONTROLLER, 0);
    rig.set_cc(admin, ENABLED);
    let (io, controller) = log_in(rig, host, controller.unwrap(), 1);
    Session { controller: controller.unwrap(), admin, io }
}

/// There have been `count` refusals, and the last was this one.
#[track_caller]
fn assert_reported(rig: &mut Rig, count: u64, host: &Host, qid: u16, reason: Failure) {
    rig.wait(10 * MILLISECOND);
    let snapshot = rig.world.snapshot();
    let last =
        snapshot.events.iter().rfind(|event| event.message.contains("failed to authenticate")).unwrap();
    let start = format!("queue {qid} of host {} at 192.0.2.", host.options.host);
    assert!(last.message.starts_with(&start) && last.message.ends_with(&reason.to_string()), "{last:?}");
    assert_eq!((snapshot.totals.auth_failures, last.warning), (count, true));
}

fn run_until(rig: &mut Rig, host: &mut SimHost, holds: impl Fn(&mut SimHost) -> bool) {
    let give_up = rig.world.now + 10 * SECOND;
    while !holds(host) {
        assert!(rig.world.now < give_up, "{:?}", host.initiator().ending());
        let is_busy = host.step(rig.world.now);
        rig.round(if is_busy { 0 } else { MILLISECOND });
    }
}

fn assert_serves_own_host(rig: &mut Rig, host: &mut SimHost, seed: u64) {
    run_until(rig, host, |host| host.is_live());
    for (queue, op, buffer) in
        [(0, Op::Write { lba: 0, fua: false }, pattern(seed, 64)), (1, Op::Read { lba: 0 }, zeros(64))]
    {
        assert!(host.initiator().submit(queue, op, buffer, 0).is_ok());
        run_until(rig, host, |host| host.initiator().completed() > 0);
        let completion = host.initiator().completion().unwrap();
        assert!(completion.result.is_ok() && completion.buffer == pattern(seed, 64));
    }
}

#[test]
fn our_host_moves_data_with_every_hash_group_and_transform_one_way_and_both() {
    let (mut rig, _drive) = Rig::with_drive(2);
    let named = rig.host();
    let pairs = Hash::ALL.into_iter().flat_map(|hash| Group::ALL.map(|group| (hash, group)));
    for ((hash, group), seed) in pairs.zip(0u8..) {
        let held = keys(&[seed], &[seed / 2 + 100][..usize::from(seed % 5 > 0)]);
        give(
            &mut rig,
            &named,
            HostKeys { dhchap_hash: Some(hash), dhchap_group: Some(group), ..held.clone() },
        );
        let (digests, sq_flow_control) =
            (Digests { header: seed.is_multiple_of(2), data: seed.is_multiple_of(3) }, seed % 7 < 4);
        let options = Options { io_queues: 2, digests, sq_flow_control, ..holding(&named, held).options };
        let mut host = rig.world.boot_host(100 + seed, 0, options).unwrap();
        assert_serves_own_host(&mut rig, &mut host, seed.into());
        host.abandon(rig.world.now);
    }
    assert_eq!(rig.world.snapshot().totals.auth_failures, 0);
}

#[test]
fn our_host_authenticates_when_it_reconnects_and_gives_up_once_its_key_is_refused() {
    let (mut rig, _drive) = Rig::with_drive(1);
    let named = keyed_host(&mut rig, keys(&[1], &[2]));
    let mut host = rig.world.boot_host(100, 0, Options { io_queues: 2, ..named.options.clone() }).unwrap();
    assert_serves_own_host(&mut rig, &mut host, 1);
    give(&mut rig, &named, keys(&[3], &[2]));
    give(&mut rig, &named, keys(&[3, 1], &[2]));
    run_until(&mut rig, &mut host, |host| host.initiator().reconnections() == 1);
    assert_serves_own_host(&mut rig, &mut host, 2);
    give(&mut rig, &named, keys(&[3], &[2]));
    run_until(&mut rig, &mut host, |host| host.initiator().ending().is_some());
    assert_eq!(host.initiator().ending(), Some(&Error::from(Failure::Refused(1))));
}

#[test]
fn no_key_a_wrong_key_and_another_hosts_key_are_refused() {
    let (mut rig, _drive) = Rig::with_drive(2);
    let (alice, bob) = (keyed_host(&mut rig, keys(&[1], &[])), keyed_host(&mut rig, keys(&[4], &[])));
    let (queue, outcome) = log_in(&mut rig, &holding(&alice, keys(&[], &[])), ANY_CONTROLLER, 0);
    assert_eq!(outcome, Err(Error::from(Failure::NoKey)));
    rig.reset(queue);
    assert_reported(&mut rig, 1, &alice, 0, Failure::Abandoned);

    let mut untransformed = keys(&[1], &[]);
    untransformed.dhchap[0].transform = None;
    for (held, count) in [keys(&[5], &[]), bob.options.keys.clone(), untransformed].into_iter().zip(2..) {
        let (queue, outcome) = log_in(&mut rig, &holding(&alice, held), ANY_CONTROLLER, 0);
        assert_eq!(outcome, Err(Error::from(Failure::Refused(1))));
        assert_reported(&mut rig, count, &alice, 0, Failure::WrongResponse);
        assert!(rig[queue].has_ended && rig.world.snapshot().controllers.is_empty());
    }
    for host in [alice, bob] {
        let io = session(&mut rig, &host).io;
        rig.assert_serves(io);
    }
    rig.finish();
}

#[test]
fn a_replayed_response_is_refused() {
    let (mut rig, _drive) = Rig::with_drive(1);
    for (group, count) in [(Group::Null, 1), (Group::Ffdhe2048, 2)] {
        let host = keyed_host(&mut rig, HostKeys { dhchap_group: Some(group), ..keys(&[1], &[]) });
        let (first, second) = (rig.open(&host), rig.open(&host));
        let login = || Login::new(&host.options, ANY_CONTROLLER, 0, 128);
        let (outcome, recording) = converse(&mut rig, first, login());
        assert!(outcome.is_ok());
        let mut login = login();
        let replay = |data: &Vec<u8>| {
            let answer = rig.run(second, login.command().0, data);
            login.complete(answer.status, answer.result, &answer.data)
        };
        assert_eq!(Vec::from_iter(recording.iter().map(replay))[4], Err(Error::from(Failure::Refused(1))));
        assert_reported(&mut rig, count, &host, 0, Failure::WrongResponse);
        assert!(rig[second].has_ended && !rig[first].has_ended);
    }
    rig.finish();
}

#[test]
fn an_io_queue_that_skips_authentication_reaches_no_data_and_is_dropped() {
    let (mut rig, drive) = Rig::with_drive(2);
    let host = keyed_host(&mut rig, keys(&[1], &[2]));
    let Session { controller, io, .. } = session(&mut rig, &host);
    let (skipper, commands) = (rig.io_queue(&host, controller, 2), drive.counters().commands);
    for (command, data) in [(read(0, 8), vec![]), (write(0, 8), pattern(1, 8))] {
        assert_eq!(rig.status(skipper, command, &data), Status::AUTHENTICATION_REQUIRED.dnr());
    }
    assert!(rig.status(skipper, write(0, 256), &pattern(1, 256)).has_dnr());
    assert_reported(&mut rig, 1, &host, 2, Failure::Skipped);
    assert_eq!(drive.counters().commands, commands);

    let (real, outcome) = log_in(&mut rig, &host, controller, 2);
    assert_eq!(outcome, Ok(controller));
    assert!((29 * SECOND..31 * SECOND).contains(&rig.until(|rig| rig[skipper].has_ended)));
    [io, real].into_iter().for_each(|queue| rig.assert_serves(queue));
    assert_reported(&mut rig, 1, &host, 2, Failure::Skipped);
    rig.finish();
}

#[test]
fn io_goes_on_through_a_rotation_and_a_revoked_keys_writes_have_ended_when_the_change_has() {
    let (mut rig, _drive) = Rig::with_drive(2);
    let host = keyed_host(&mut rig, keys(&[1], &[2]));
    let Session { admin, io, .. } = session(&mut rig, &host);
    rig.world.drive_pace = 0;
    let under_way = rig[io].submit(write(0, 8), &pattern(1, 8));
    give(&mut rig, &host, keys(&[1, 3], &[2]));
    for queue in [admin, io] {
        authenticate_again(&mut rig, &holding(&host, keys(&[3], &[2])), queue);
    }
    give(&mut rig, &host, keys(&[3], &[2]));
    rig.world.drive_pace = 8;
    assert_eq!(rig.answer(io, under_way).status, Status::SUCCESS);

    rig.world.drive_pace = 0;
    rig[io].submit(write(0, 8), &pattern(2, 8));
    rig.wait(MILLISECOND);
    begin_giving(&mut rig, &host, keys(&[5], &[2]));
    rig.wait(SECOND);
    assert!(rig[admin].has_ended && rig[io].has_ended && !rig.world.has_settled().unwrap());
    rig.world.drive_pace = 8;
    rig.until(|rig| rig.world.has_settled().unwrap());
    assert_eq!(rig.world.snapshot().totals.auth_failures, 0);
    rig.finish();
}

#[test]
fn a_queue_that_has_not_authenticated_gets_only_a_few_buffers() {
    let (mut rig, _drive) = Rig::with_drive(1);
    let host = keyed_host(&mut rig, keys(&[1], &[]));
    let (queue, connect) = rig.begin_connect(&host, ANY_CONTROLLER, 0);
    assert_eq!(rig.answer(queue, connect).status, Status::SUCCESS);
    rig[queue].protocol.set_max_in_capsule(0);
    rig[queue].withholds_data = true;
    for _ in 0..30 {
        rig[queue].submit(Command { opcode: opcode::admin::SET_FEATURES, ..write(0, 16) }, &[]);
    }
    rig.wait(10 * MILLISECOND);
    let refused =
        rig[queue].answers.values().filter(|it| it.status == Status::COMMAND_SEQUENCE_ERROR).count();
    assert_eq!((rig[queue].asked, refused), (8, 22));
    rig.finish();
}

#[test]
fn many_queues_authenticate_at_once_through_the_real_worker() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = loopback::config(folder.path(), Vec::new());
    let address = loopback::address(&config);
    let mut options = host::Options::new(sim::load(1).host, [1; 16], sim::subsystem());
    let held = |seed| Some(key(seed).reveal().parse::<host::DhchapKey>().unwrap());
    (options.io_queues, options.dhchap_key, options.dhchap_ctrl_key) = (32, held(1), held(2));
    config.subsystems[0].host_keys.insert(options.host.clone(), keys(&[1], &[2]));
    let target = Target::start(&config).unwrap();
    let connect =
        |options: &host::Options| host::Host::<Vec<u8>>::connect(Link::kernel(), address, options).map(drop);
    assert_eq!(connect(&options), Ok(()));
    options.dhchap_key = held(3);
    assert_eq!(connect(&options), Err(Error::from(Failure::Refused(1))));
    assert_eq!(target.monitor().snapshot().unwrap().totals.auth_failures, 1);
}
