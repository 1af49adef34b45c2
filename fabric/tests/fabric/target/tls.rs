//! Who must come through TLS, under which identity, and what a change of keys ends.

use shunt_fabric::keys::Hash;
use shunt_fabric::target::{CloseReason, Config, Notice, Refusal};
use shunt_fabric::tls::Credential;
use shunt_nvme_spec::Status;

use super::rig::*;
use crate::psk::key;
use crate::{le16, le64};

const CLEAR_PORT: usize = 0;
const TLS_PORT: usize = 1;
const OLD: u8 = 1;
const NEW: u8 = 2;

fn set_keys(config: &mut Config, host: &str, fills: &[u8]) {
    let keys = config.subsystems[0].host_keys.entry(host.parse().unwrap()).or_default();
    keys.tls = fills.iter().map(|&fill| key(Hash::Sha256, fill)).collect();
}

/// Alice has two keys for the database, and Bob none.
fn rig() -> Rig {
    let mut config = two_ports();
    config.ports.get_mut(&TLS_PORT).unwrap().tls = true;
    set_keys(&mut config, ALICE, &[OLD, NEW]);
    Rig::with(config)
}

/// The next queues come through TLS, as Alice.
fn shake_hands(rig: &mut Rig, subsystem: &str, fill: u8) {
    let [host, subsystem] = [ALICE, subsystem].map(|name| name.parse().unwrap());
    (rig.origin.port, rig.credential) =
        (TLS_PORT, Some(Credential { host, subsystem, key: key(Hash::Sha256, fill) }));
}

fn go_clear(rig: &mut Rig) {
    (rig.origin.port, rig.credential) = (CLEAR_PORT, None);
}

#[track_caller]
fn refusal(rig: &mut Rig, connect: Connect) -> Refusal {
    let (status, _) = rig.refusal(connect);
    let Some(&Notice::Refused { reason, .. }) = rig.notices.last() else { panic!("{:?}", rig.notices) };
    assert!(reason.is_about_tls() && status.dnr() == Status::CONNECT_INVALID_HOST.dnr());
    reason
}

#[test]
fn a_host_with_a_key_gets_no_queue_in_the_clear() {
    let mut rig = rig();
    rig.change(|config| config.subsystems[0].allow_any_host = true);
    assert_eq!(refusal(&mut rig, ALICE_DB), Refusal::NeedsTls);
    rig.connect(Connect::admin(BOB, DB));
    rig.connect(Connect::admin(ALICE, PUBLIC));

    shake_hands(&mut rig, DB, OLD);
    let admin = rig.enabled(ALICE_DB);
    rig.io_queue(admin, 1);
    go_clear(&mut rig);
    assert_eq!(refusal(&mut rig, admin.io(2)), Refusal::NeedsTls);
    assert_eq!(rig.closes(), []);
}

#[test]
fn a_port_with_tls_takes_no_connect_without_a_handshake() {
    let mut rig = rig();
    rig.origin.port = TLS_PORT;
    for subsystem in [DB, PUBLIC, DISCOVERY] {
        assert_eq!(refusal(&mut rig, Connect::admin(BOB, subsystem)), Refusal::NeedsTls);
    }
}

#[test]
fn connect_must_name_the_identitys_host_and_subsystem() {
    let mut rig = rig();
    let bob = rig.enabled(Connect::admin(BOB, DB));
    shake_hands(&mut rig, DB, OLD);
    for connect in
        [Connect::admin(BOB, DB), bob.io(1), Connect::admin(ALICE, PUBLIC), Connect::admin(ALICE, DISCOVERY)]
    {
        assert_eq!(refusal(&mut rig, connect), Refusal::OtherIdentity);
    }
    shake_hands(&mut rig, DISCOVERY, OLD);
    assert_eq!(refusal(&mut rig, ALICE_DB), Refusal::OtherIdentity);
    rig.connect(Connect::admin(ALICE, DISCOVERY));
}

#[test]
fn dropping_a_key_ends_each_controller_with_a_queue_that_rests_on_it() {
    let mut rig = rig();
    shake_hands(&mut rig, DB, NEW);
    let [fresh, mixed] = [(); 2].map(|()| rig.enabled(ALICE_DB));
    rig.io_queue(fresh, 1);
    shake_hands(&mut rig, DB, OLD);
    let (io, unbound) = (rig.io_queue(mixed, 1), rig.new_queue());
    shake_hands(&mut rig, DISCOVERY, OLD);
    let discovery = rig.enabled(Connect::admin(ALICE, DISCOVERY));

    let token = rig.change(|config| set_keys(config, ALICE, &[NEW]));
    let ended = [unbound, io, mixed.queue, discovery.queue];
    assert_eq!(rig.closes(), ended.map(|queue| (queue, CloseReason::TlsKeyChanged)));
    rig.settle();
    assert_eq!(
        (rig.controller_ids(), rig.finished_changes.len()),
        (vec![fresh.id], 0),
        "a write may still run"
    );
    rig.drain(io);
    rig.poll();
    assert_eq!(rig.finished_changes, [token]);

    // Its handshake began before the change.
    shake_hands(&mut rig, DB, OLD);
    assert_eq!(refusal(&mut rig, ALICE_DB), Refusal::TlsKeyRevoked);
}

#[test]
fn a_first_key_ends_the_hosts_controllers_in_the_clear_and_a_second_none() {
    let mut rig = rig();
    let bob = rig.enabled(Connect::admin(BOB, DB));
    rig.enabled(Connect::admin(BOB, PUBLIC));
    rig.change(|config| set_keys(config, ALICE, &[OLD]));
    shake_hands(&mut rig, DB, OLD);
    rig.enabled(ALICE_DB);
    rig.change(|config| set_keys(config, ALICE, &[NEW, OLD]));
    assert_eq!(rig.closes(), []);
    rig.change(|config| set_keys(config, BOB, &[NEW]));
    assert_eq!(rig.closes(), [(bob.queue, CloseReason::TlsKeyChanged)]);
}

#[test]
fn discovery_shows_each_host_the_ports_that_it_can_use_and_what_they_require() {
    let mut rig = rig();
    let [alice, bob] = [ALICE, BOB].map(|host| rig.enabled(Connect::admin(host, DISCOVERY)));
    // The generation, and each entry's PORTID, TREQ and SECTYPE.
    let read = |rig: &mut Rig, admin| {
        let header = rig.log(admin, 0x70, 0, 20).unwrap();
        let entries = rig.log(admin, 0x70, 1024, 1024 * le64(&header, 8) as u32).unwrap();
        (le64(&header, 0), Vec::from_iter(entries.chunks(1024).map(|it| (le16(it, 4), it[3], it[768]))))
    };
    let (clear, tls) = ((1, 0b100, 0), (2, 0b101, 2));
    assert_eq!(read(&mut rig, alice), (1, vec![tls, clear]));
    assert_eq!(read(&mut rig, bob), (1, vec![clear, clear]));
    rig.change(|config| set_keys(config, BOB, &[OLD]));
    assert_eq!(read(&mut rig, bob), (2, vec![tls, clear]));
    rig.change(|config| set_keys(config, BOB, &[NEW]));
    assert_eq!(read(&mut rig, bob).0, 2);
}
