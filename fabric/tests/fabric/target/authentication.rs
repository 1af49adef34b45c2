//! DH-HMAC-CHAP between the host's login and the control plane.

use shunt_fabric::auth::{Failure, Group};
use shunt_fabric::host::{Error, Login, Options, command};
use shunt_fabric::keys::{DhchapKey, Hash, HostKeys};
use shunt_fabric::limits::{MAX_CONTROLLERS_PER_HOST, MAX_UNAUTHENTICATED, MAX_UNAUTHENTICATED_PER_ADDRESS};
use shunt_fabric::target::{CloseReason, Notice, QueueKey};
use shunt_nvme_spec::{Command, Status};

use super::rig::{ALICE, ALICE_DB, Answer, BOB, CC, Connect, DB, DISCOVERY, ENABLED, Pending, Rig, SECOND};

const ATR: u64 = 1 << 17;
const SEND: u8 = 5;
const RECEIVE: u8 = 6;
const ANY: u16 = 0xffff;

fn keys(host: &[u8], controller: &[u8]) -> HostKeys {
    let key = |&seed: &u8| DhchapKey { secret: vec![seed; 32].into(), transform: None };
    let [dhchap, dhchap_ctrl] = [host, controller].map(|seeds| seeds.iter().map(key).collect());
    HostKeys { dhchap, dhchap_ctrl, ..HostKeys::default() }
}

fn give(rig: &mut Rig, keys: HostKeys) -> u64 {
    rig.change(|config| drop(config.subsystems[0].host_keys.insert(ALICE.parse().unwrap(), keys)))
}

fn keyed(keys: HostKeys) -> Rig {
    let mut rig = Rig::new();
    give(&mut rig, keys);
    rig
}

fn failures(rig: &mut Rig) -> Vec<Failure> {
    rig.poll();
    let reason =
        |notice| if let Notice::Unauthenticated { reason, .. } = notice { Some(reason) } else { None };
    rig.notices.drain(..).filter_map(reason).collect()
}

fn work(rig: &mut Rig) {
    while let Some(job) = rig.target.poll_job() {
        rig.target.job_done(job.ticket, Some(job.run()), rig.now);
    }
}

/// One of Alice's queues.
struct Dialogue {
    queue: QueueKey,
    login: Login,
}

impl Dialogue {
    fn new(rig: &mut Rig, keys: &HostKeys, controller: u16, qid: u16) -> Self {
        let options = Options::new(ALICE.parse().unwrap(), ALICE_DB.host_id, DB.parse().unwrap());
        let options = Options { keys: keys.clone(), ..options };
        Self { queue: rig.new_queue(), login: Login::new(&options, controller, qid, 32) }
    }

    /// Having run this many commands.
    fn after(rig: &mut Rig, keys: &HostKeys, steps: usize) -> Self {
        let mut dialogue = Self::new(rig, keys, ANY, 0);
        (0..steps).for_each(|_| assert_eq!(dialogue.step(rig), Ok(None)));
        dialogue
    }

    fn again(rig: &mut Rig, keys: &HostKeys, queue: QueueKey) -> Self {
        let mut dialogue = Self { queue, ..Self::new(rig, keys, ANY, 0) };
        assert_eq!(dialogue.login.complete(Status::SUCCESS, ATR, &[]), Ok(None));
        dialogue
    }

    fn send(&self, rig: &mut Rig) -> Pending {
        let (command, data) = self.login.command();
        rig.send(self.queue, command, data)
    }

    fn ask(&self, rig: &mut Rig) -> Answer {
        let pending = self.send(rig);
        work(rig);
        rig.answer(pending).expect("it is held")
    }

    fn hear(&mut self, answer: &Answer) -> Result<Option<u16>, Error> {
        self.login.complete(answer.status, answer.result, &answer.data)
    }

    fn step(&mut self, rig: &mut Rig) -> Result<Option<u16>, Error> {
        self.hear(&self.ask(rig))
    }

    fn finish(&mut self, rig: &mut Rig) -> Result<u16, Error> {
        std::iter::repeat_with(|| self.step(rig)).find_map(Result::transpose).unwrap()
    }

    /// Sends a message in place of the host's, and returns the start of the next from the controller.
    fn say(&self, rig: &mut Rig, message: &[u8]) -> Vec<u8> {
        let pending = rig.send(self.queue, command::authentication(SEND, message.len() as u32), message);
        work(rig);
        assert_eq!(rig.answer(pending).unwrap().status, Status::SUCCESS);
        rig.run(self.queue, command::authentication(RECEIVE, 4096)).data[..8].to_vec()
    }
}

/// An enabled controller's id, its admin queue and an I/O queue.
fn session(rig: &mut Rig, keys: &HostKeys) -> (u16, [QueueKey; 2]) {
    let mut admin = Dialogue::new(rig, keys, ANY, 0);
    let id = admin.finish(rig).unwrap();
    rig.run(admin.queue, command::set_property(CC, ENABLED)).result().unwrap();
    let mut io = Dialogue::new(rig, keys, id, 1);
    assert_eq!(io.finish(rig), Ok(id));
    (id, [admin.queue, io.queue])
}

#[test]
fn the_challenge_has_the_hash_and_group_that_both_ends_allow() {
    let only = |dhchap_hash, dhchap_group| HostKeys { dhchap_hash, dhchap_group, ..keys(&[1], &[2]) };
    let mut transformed = only(None, None);
    transformed.dhchap[0].transform = Some(Hash::Sha384);
    let cases = [
        (only(None, None), only(None, None), (1, 1, 256)),
        (transformed.clone(), transformed, (2, 1, 256)),
        (only(Some(Hash::Sha512), Some(Group::Null)), only(None, None), (3, 0, 0)),
        (only(None, None), only(Some(Hash::Sha384), Some(Group::Ffdhe8192)), (2, 5, 1024)),
    ];
    for (targets, hosts, expected) in cases {
        let mut rig = keyed(targets);
        let mut dialogue = Dialogue::after(&mut rig, &hosts, 2);
        let challenge = dialogue.ask(&mut rig);
        assert_eq!((challenge.data[8], challenge.data[9], crate::le16(&challenge.data, 10)), expected);
        assert_eq!(dialogue.hear(&challenge), Ok(None));
        assert_eq!((dialogue.finish(&mut rig), failures(&mut rig)), (Ok(1), vec![]));
    }
}

#[test]
fn a_queue_is_bound_only_by_the_last_message() {
    for (keys, commands) in [(keys(&[1], &[]), 5), (keys(&[1], &[2]), 6)] {
        let mut rig = keyed(keys.clone());
        let mut dialogue = Dialogue::after(&mut rig, &keys, commands - 1);
        for command in [command::get_property(0), command::identify(1, 0), command::keep_alive()] {
            assert_eq!(rig.run(dialogue.queue, command).status, Status::AUTHENTICATION_REQUIRED.dnr());
        }
        assert!(rig.bindings.is_empty() && rig.controller_ids().is_empty());
        assert_eq!(failures(&mut rig), [Failure::Skipped]);
        assert_eq!(dialogue.step(&mut rig), Ok(Some(1)));
        assert_eq!(rig.bindings[&dialogue.queue].controller, 1);
    }
}

#[test]
fn each_bad_message_gets_its_explanation_and_ends_the_queue() {
    type Edit = fn(&mut Vec<u8>);
    const NEGOTIATE: usize = 1;
    const REPLY: usize = 3;
    const SUCCESS2: usize = 5;
    let cases: [(usize, Edit, Failure, u8); 16] = [
        (NEGOTIATE, |it| it[8] = 2, Failure::Protocol, 2),
        (NEGOTIATE, |it| it[6] = 1, Failure::Concatenation, 3),
        (NEGOTIATE, |it| it[12..15].fill(9), Failure::Hash, 4),
        (NEGOTIATE, |it| it[11] = 0, Failure::Group, 5),
        (NEGOTIATE, |it| it[10] = 31, Failure::Payload, 6),
        (NEGOTIATE, |it| it[7] = 2, Failure::Payload, 6),
        (NEGOTIATE, |it| it[..2].copy_from_slice(&[1, 4]), Failure::Turn, 7),
        (REPLY, |it| it[16] ^= 1, Failure::WrongResponse, 1),
        (REPLY, |it| it[200] ^= 1, Failure::WrongResponse, 1),
        (REPLY, |it| it[80..].fill(0), Failure::Payload, 6),
        (REPLY, |it| it[10..12].fill(0), Failure::Payload, 6),
        (REPLY, |it| it[6] = 0, Failure::Payload, 6),
        (REPLY, |it| it[4] ^= 1, Failure::Payload, 6),
        (REPLY, |it| it[12..16].fill(0), Failure::Payload, 6),
        (REPLY, |it| it[1] = 4, Failure::Turn, 7),
        (SUCCESS2, |it| it[4] ^= 1, Failure::Payload, 6),
    ];
    for (steps, edit, failure, code) in cases {
        let mut rig = keyed(keys(&[1], &[2]));
        let dialogue = Dialogue::after(&mut rig, &keys(&[1], &[2]), steps);
        let sound = dialogue.login.command().1.to_vec();
        let mut message = sound.clone();
        edit(&mut message);
        assert_eq!(dialogue.say(&mut rig, &message), [0, 0xf1, 0, 0, message[4], 0, 1, code], "{failure}");
        assert_eq!(rig.closes(), [(dialogue.queue, CloseReason::Unauthenticated)]);
        // What was under way before the queue closed is no second guess.
        assert_eq!(dialogue.ask(&mut rig).status, Status::SUCCESS);
        assert!(!rig.run(dialogue.queue, command::authentication(RECEIVE, 4096)).status.is_success());
        rig.drain(dialogue.queue);
        assert_eq!((failures(&mut rig), rig.bindings.len()), (vec![failure], 0));
    }
}

#[test]
fn the_controllers_own_challenge_is_not_answered() {
    let mut rig = keyed(keys(&[1], &[1]));
    let mut dialogue = Dialogue::after(&mut rig, &keys(&[1], &[1]), 2);
    let challenge = dialogue.ask(&mut rig);
    dialogue.hear(&challenge).unwrap();
    let mut reply = dialogue.login.command().1.to_vec();
    reply[48..80].copy_from_slice(&challenge.data[16..48]);
    assert_eq!(dialogue.say(&mut rig, &reply)[6..], [1, 1]);
    assert_eq!(failures(&mut rig), [Failure::Reflected]);
}

#[test]
fn the_host_refuses_a_success_for_another_hash() {
    let mut rig = keyed(keys(&[1], &[]));
    let mut dialogue = Dialogue::after(&mut rig, &keys(&[1], &[]), 4);
    let mut success = dialogue.ask(&mut rig);
    success.data[6] = 48;
    assert_eq!(dialogue.hear(&success), Ok(None));
    assert_eq!(dialogue.finish(&mut rig), Err(Error::from(Failure::Payload)));
}

#[test]
fn a_host_with_a_key_cannot_have_its_subsystems_name() {
    let (mut rig, namesake) = (Rig::new(), Connect::admin(DB, DB));
    rig.change(|config| config.subsystems[0].allow_any_host = true);
    rig.connect(namesake);
    rig.change(|config| drop(config.subsystems[0].host_keys.insert(DB.parse().unwrap(), keys(&[1], &[]))));
    assert_eq!(rig.refusal(namesake), (Status::CONNECT_INVALID_HOST.dnr(), 0));
}

#[test]
fn a_host_with_a_controller_key_accepts_only_a_controller_that_proves_it() {
    let mutual = keys(&[1], &[2]);
    let refusal = |rig: &mut Rig| (Dialogue::new(rig, &mutual, ANY, 0).finish(rig), failures(rig));
    let failed = |hosts, targets| (Err(Error::from(hosts)), vec![targets]);
    assert_eq!(refusal(&mut keyed(keys(&[1], &[3]))), failed(Failure::WrongResponse, Failure::Refused(1)));
    assert_eq!(refusal(&mut keyed(keys(&[1], &[]))), failed(Failure::Refused(1), Failure::NoControllerKey));
    assert_eq!(refusal(&mut Rig::new()), failed(Failure::Refused(1), Failure::NoKey));

    let mut rig = keyed(mutual.clone());
    let mut dialogue = Dialogue::after(&mut rig, &mutual, 4);
    let mut success = dialogue.ask(&mut rig);
    success.data[8] = 0;
    assert_eq!(dialogue.hear(&success), Ok(None));
    assert_eq!(dialogue.finish(&mut rig), Err(Error::from(Failure::NoResponse)));
    assert!(rig.bindings.is_empty());
}

#[test]
fn a_bad_command_or_a_busy_worker_leaves_the_transaction_as_it_was() {
    let mut rig = keyed(keys(&[1], &[]));
    let mut dialogue = Dialogue::after(&mut rig, &keys(&[1], &[]), 2);
    let (queue, receive) = (dialogue.queue, command::authentication(RECEIVE, 4096));
    let other_protocol = Command { cdw10: 0xea01_0100.into(), ..receive };
    for command in
        [other_protocol, Command { cdw11: 8.into(), ..receive }, command::authentication(RECEIVE, 64)]
    {
        assert_eq!(rig.run(queue, command).status, Status::INVALID_FIELD.dnr());
    }
    assert_eq!(dialogue.step(&mut rig), Ok(None));
    assert_eq!(rig.run(queue, receive).status, Status::COMMAND_SEQUENCE_ERROR.dnr());

    let reply = dialogue.send(&mut rig);
    let job = rig.target.poll_job().unwrap();
    assert_eq!(dialogue.ask(&mut rig).status, Status::COMMAND_SEQUENCE_ERROR.dnr());
    rig.target.job_done(job.ticket, None, rig.now);
    assert_eq!(rig.answer(reply).unwrap().status, Status::COMMAND_INTERRUPTED);
    assert_eq!(dialogue.finish(&mut rig), Ok(1));

    let gone = Dialogue::after(&mut rig, &keys(&[1], &[]), 3);
    let reply = gone.send(&mut rig);
    rig.drain(gone.queue);
    work(&mut rig);
    assert_eq!((rig.answer(reply), failures(&mut rig)), (None, vec![Failure::Abandoned]));
}

#[test]
fn queues_that_only_claim_a_name_take_nothing_from_its_host() {
    let (mut rig, alice) = (keyed(keys(&[1], &[])), keys(&[1], &[]));
    rig.change(|config| config.subsystems[0].controller_ids = Some(1..=2));
    let (id, [admin, _]) = session(&mut rig, &alice);
    let claim = |rig: &mut Rig, connect| {
        let pending = rig.dial(connect);
        assert_eq!(rig.answer(pending).unwrap().result().map(|result| result & ATR), Ok(ATR));
        pending.0
    };
    for qid in [1, 2] {
        claim(&mut rig, Connect { controller: id, qid, ..ALICE_DB });
    }
    for _ in 0..MAX_CONTROLLERS_PER_HOST {
        claim(&mut rig, ALICE_DB);
        rig.connect(Connect::admin(ALICE, DISCOVERY));
    }
    assert_eq!(Dialogue::new(&mut rig, &alice, id, 2).finish(&mut rig), Ok(id));
    assert_eq!(Dialogue::new(&mut rig, &alice, ANY, 0).finish(&mut rig), Ok(3 - id));
    let shares_allowance = rig.bindings.values().filter(|it| it.host == rig.bindings[&admin].host);
    assert!(shares_allowance.map(|binding| binding.subsystem).eq([Some(0); 4]));

    // Nor do they keep its controller alive.
    let impostor = claim(&mut rig, Connect { controller: id, qid: 3, ..ALICE_DB });
    assert_eq!(rig.closes(), []);
    for _ in 0..3 {
        rig.wait(4 * SECOND);
        rig.run(impostor, command::flush(1));
    }
    assert!(rig.closes().contains(&(admin, CloseReason::KeepAliveExpired)));
}

#[test]
fn too_many_unauthenticated_queues_lose_the_oldest_of_the_busiest_address() {
    let (mut rig, alice) = (keyed(keys(&[1], &[])), keys(&[1], &[]));
    let mut patient = Dialogue::after(&mut rig, &alice, 1);
    let flood = |rig: &mut Rig, last: u8, count| {
        rig.origin.peer = [198, 51, 100, last].into();
        Vec::from_iter((0..count).map(|_| (rig.dial(ALICE_DB).0, CloseReason::Unauthenticated)))
    };
    let first = flood(&mut rig, 0, MAX_UNAUTHENTICATED_PER_ADDRESS + 2);
    assert_eq!(rig.closes(), first[..2]);
    for last in 1..(MAX_UNAUTHENTICATED / MAX_UNAUTHENTICATED_PER_ADDRESS) as u8 {
        flood(&mut rig, last, MAX_UNAUTHENTICATED_PER_ADDRESS);
    }
    assert_eq!((rig.closes(), failures(&mut rig)), (vec![first[2]], vec![Failure::Crowded; 3]));
    assert_eq!(patient.finish(&mut rig), Ok(1));
    rig.connect(Connect::admin(BOB, DB));
}

#[test]
fn one_that_finds_no_place_after_it_has_authenticated_may_try_again() {
    let (mut rig, alice) = (keyed(keys(&[1], &[])), keys(&[1], &[]));
    rig.change(|config| config.subsystems[0].controller_ids = Some(7..=7));
    let [mut first, second, third] = [4; 3].map(|steps| Dialogue::after(&mut rig, &alice, steps));
    assert_eq!(first.finish(&mut rig), Ok(7));
    // Linux repeats the command, and would take DNR as final.
    (0..2).for_each(|_| assert_eq!(second.ask(&mut rig).status, Status::CONNECT_CONTROLLER_BUSY));
    give(&mut rig, keys(&[2], &[]));
    assert_eq!(third.ask(&mut rig).status, Status::CONNECT_CONTROLLER_BUSY);
    assert_eq!(rig.controller_ids(), []);
}

#[test]
fn a_new_key_ends_the_controllers_from_before_and_the_next_waits_for_their_commands() {
    for (old, new) in [(&[][..], &[1][..]), (&[1], &[2]), (&[1], &[])] {
        let mut rig = keyed(keys(old, &[]));
        let (_, [admin, io]) = session(&mut rig, &keys(old, &[]));
        let token = give(&mut rig, keys(new, &[]));
        rig.settle();
        assert_eq!(rig.closes(), [io, admin].map(|queue| (queue, CloseReason::KeysChanged)));
        rig.wait(3 * SECOND);
        let next = Dialogue::after(&mut rig, &keys(new, &[]), 4 * new.len());
        let last = next.send(&mut rig);
        assert!(rig.answer(last).is_none() && !rig.finished_changes.contains(&token));
        rig.drain(io);
        assert_eq!(rig.answer(last).unwrap().status, Status::SUCCESS);
        assert!(rig.finished_changes.contains(&token) && rig.bindings.contains_key(&next.queue));
    }
}

#[test]
fn a_controller_outlasts_a_rotation_only_if_every_queue_has_authenticated_again() {
    for renewed in [2, 1] {
        let mut rig = keyed(keys(&[1], &[3]));
        let (id, queues) = session(&mut rig, &keys(&[1], &[3]));
        give(&mut rig, keys(&[1, 2], &[3, 4]));
        for &queue in &queues[..renewed] {
            assert!(Dialogue::again(&mut rig, &keys(&[2], &[4]), queue).finish(&mut rig).is_ok());
        }
        assert_eq!(rig.closes(), []);
        give(&mut rig, keys(&[2], &[4]));
        assert_eq!(rig.controller_ids().contains(&id), renewed == 2);
    }
}

#[test]
fn failing_to_authenticate_again_ends_the_controller() {
    for qid in [0, 1] {
        let mut rig = keyed(keys(&[1], &[]));
        let (_, [admin, io]) = session(&mut rig, &keys(&[1], &[]));
        let outcome = Dialogue::again(&mut rig, &keys(&[2], &[]), [admin, io][qid]).finish(&mut rig);
        assert_eq!(outcome, Err(Error::from(Failure::Refused(1))));
        assert_eq!(rig.closes(), [io, admin].map(|queue| (queue, CloseReason::Unauthenticated)));
        assert_eq!(failures(&mut rig), [Failure::WrongResponse]);
    }
}
