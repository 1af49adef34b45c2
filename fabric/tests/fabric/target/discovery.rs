//! What discovery shows to whom.

use shunt_fabric::Transport;
use shunt_fabric::host::command;
use shunt_fabric::target::{CloseReason, Config, Origin, Port, Referral};
use shunt_nvme_spec::Status;

use super::events::{notice, post};
use super::rig::*;
use crate::{le16, le32, le64};

/// Reads the log as libnvme does: the header, the entries, then the header again.
fn discover(rig: &mut Rig, host: &str) -> Vec<Vec<u8>> {
    let admin = rig.enabled(Connect::admin(host, DISCOVERY));
    let header = rig.log(admin, 0x70, 0, 20).unwrap();
    assert_eq!(le16(&header, 16), 0, "RECFMT");
    let entries = (1..=le64(&header, 8)).map(|index| rig.log(admin, 0x70, index * 1024, 1024).unwrap());
    let entries = entries.collect();
    assert_eq!(rig.log(admin, 0x70, 0, 20), Ok(header));
    entries
}

/// The addresses that a host is given when it reaches `ports[port]` at `local`.
fn addresses(ports: &[Port], port: usize, local: &str) -> Vec<String> {
    let mut rig = Rig::with(Config { ports: ports.iter().copied().enumerate().collect(), ..config() });
    rig.origin = Origin { port, local: local.parse().unwrap(), discovery_only: true, ..rig.origin };
    let describe = |entry: &Vec<u8>| {
        let address = text(&entry[512..768], ' ');
        assert_eq!(entry[1], if address.contains(':') { 2 } else { 1 }, "ADRFAM");
        format!("{}: {address} {}", le16(entry, 4), text(&entry[32..64], ' '))
    };
    discover(&mut rig, STRANGER).iter().map(describe).collect()
}

#[test]
fn an_address_that_is_lost_or_changed_shows_in_a_new_generation() {
    let mut rig = Rig::new();
    let (old, new) = (rig.origin.local.ip(), [198, 51, 100, 7].into());
    let admin = rig.enabled(Connect::admin(STRANGER, DISCOVERY));
    for (to, generation, entries) in [(None, 2, 0), (Some(new), 3, 1)] {
        rig.target.move_address(old, to);
        let header = rig.log(admin, 0x70, 0, 20).unwrap();
        assert_eq!((le64(&header, 0), le64(&header, 8)), (generation, entries));
    }
    assert_eq!(text(&rig.log(admin, 0x70, 1024, 1024).unwrap()[512..768], ' '), "198.51.100.7");
}

#[test]
fn a_host_sees_only_what_it_may_use_on_either_port() {
    let mut rig = Rig::new();
    for discovery_only in [false, true] {
        rig.origin.discovery_only = discovery_only;
        for (host, expected) in [(ALICE, &[DB, PUBLIC][..]), (STRANGER, &[PUBLIC])] {
            let entries = discover(&mut rig, host);
            assert_eq!(
                entries.iter().map(|entry| text(&entry[256..512], '\0')).collect::<Vec<_>>(),
                expected
            );
        }
    }
    let mut config = config();
    config.subsystems[1].allow_any_host = false;
    assert_eq!(discover(&mut Rig::with(config), STRANGER).len(), 0);
}

#[test]
fn an_entry_describes_a_dynamic_tcp_controller() {
    let entry = discover(&mut Rig::new(), STRANGER).remove(0);
    assert_eq!(entry[..4], [3, 1, 2, 4], "TRTYPE, ADRFAM, SUBTYPE and TREQ");
    assert_eq!([4, 6, 8].map(|at| le16(&entry, at)), [1, 0xffff, 128], "PORTID, CNTLID and ASQSZ");
    assert_eq!((text(&entry[512..768], ' '), text(&entry[32..64], ' ')), ("192.0.2.10", "4420"));
    assert_eq!(entry[768], 0, "SECTYPE");
}

#[test]
fn an_rdma_port_is_described_as_one_in_the_log_and_in_identify() {
    let mut rig = Rig::new();
    rig.origin.transport = Transport::Rdma.into();
    rig.change(|config| config.ports.get_mut(&0).unwrap().transport = Transport::Rdma.into());
    let entry = discover(&mut rig, STRANGER).remove(0);
    assert_eq!((entry[0], &entry[768..771]), (1, &[1, 1, 1][..]), "TRTYPE, then QPTYPE, PRTYPE and CMS");
    let admin = rig.enabled(ALICE_DB);
    let id = rig.identify(admin, 1, 0).unwrap();
    assert_eq!((le32(&id, 536), le32(&id, 1792) * 16), (1 | 1 << 2 | 1 << 20, 64 + 4096), "SGLS and IOCCSZ");
}

#[test]
fn the_log_reads_the_same_in_pieces() {
    let mut rig = Rig::new();
    let admin = rig.enabled(Connect::admin(ALICE, DISCOVERY));
    let whole = rig.log(admin, 0x70, 0, 4096).unwrap();
    for offset in (0..=3072).step_by(4) {
        assert_eq!(rig.log(admin, 0x70, offset as u64, 1000).unwrap(), whole[offset..][..1000]);
    }
    assert_eq!(rig.log(admin, 0x70, 3076, 4), Err(Status::INVALID_FIELD.dnr()));
}

#[test]
fn a_wildcard_advertises_the_address_that_the_host_reached() {
    let wildcards = ["0.0.0.0:4420", "0.0.0.0:4421", "[::]:4422"].map(port);
    assert_eq!(addresses(&wildcards, 0, "192.0.2.7:8009"), ["1: 192.0.2.7 4420", "2: 192.0.2.7 4421"]);
    assert_eq!(addresses(&wildcards, 2, "[2001:db8::7]:8009"), ["3: 2001:db8::7 4422"]);
    assert_eq!(addresses(&[port("[::]:4420")], 0, "[::ffff:192.0.2.7]:8009"), ["1: 192.0.2.7 4420"]);
}

#[test]
fn a_port_that_the_host_cannot_reach_is_left_out() {
    let mut ports = ["192.0.2.10:4420", "127.0.0.1:4421", "0.0.0.0:4422"].map(port);
    assert_eq!(addresses(&ports, 0, "192.0.2.10:8009"), ["1: 192.0.2.10 4420", "3: 192.0.2.10 4422"]);
    ports[0].owns_address = true;
    assert_eq!(addresses(&ports, 0, "192.0.2.10:8009"), ["1: 192.0.2.10 4420"]);
    let local = ["1: 192.0.2.10 4420", "2: 127.0.0.1 4421", "3: 127.0.0.1 4422"];
    assert_eq!(addresses(&ports, 1, "127.0.0.1:8009"), local);
}

#[test]
fn discovery_gives_no_way_to_storage() {
    let mut rig = Rig::new();
    rig.origin.discovery_only = true;
    assert_eq!(rig.refusal(ALICE_DB), (Status::CONNECT_INVALID_PARAMETERS.dnr(), 1 << 16 | 256));
    let admin = rig.enabled(Connect::admin(ALICE, DISCOVERY));
    for cns in [0, 2, 3, 6, 8] {
        assert_eq!(rig.identify(admin, cns, 1), Err(Status::INVALID_FIELD.dnr()));
    }
    assert_eq!(rig.run(admin.queue, command::new(0x08, 0, 0)).status, Status::INVALID_OPCODE.dnr());
}

#[test]
fn a_persistent_controller_hears_of_changes_to_its_own_entries() {
    let mut rig = Rig::new();
    let [alice, stranger] = [ALICE, STRANGER].map(|host| {
        let admin = rig.enabled(Connect { keep_alive_ms: 30_000, ..Connect::admin(host, DISCOVERY) });
        assert_eq!(le32(&rig.identify(admin, 1, 0).unwrap(), 92), 1 << 31, "OAES");
        rig.set_feature(admin, 0x0b, 1 << 31).unwrap();
        admin
    });
    let requests = [alice, stranger, stranger].map(|admin| post(&mut rig, admin, 1));
    let generation =
        |rig: &mut Rig, retain: u32| le64(&rig.log(stranger, 0x70 | retain << 15, 0, 20).unwrap(), 0);
    rig.resize(1, 4096);
    assert_eq!(generation(&mut rig, 0), 1);
    rig.change(|config| config.subsystems[0].allow_any_host = true);
    assert_eq!(generation(&mut rig, 1), 2);
    rig.change(|config| config.subsystems[0].allow_any_host = false);
    assert_eq!(requests.map(|it| notice(&mut rig, it)), [None, Some(0x70_f002), None]);
    assert_eq!(generation(&mut rig, 0), 3);
    rig.target.move_address(rig.origin.local.ip(), None);
    assert_eq!([0, 2].map(|index| notice(&mut rig, requests[index])), [Some(0x70_f002); 2]);
}

#[test]
fn ports_keep_their_ids_and_leases_as_others_come_and_go() {
    let mut rig = Rig::with(two_ports());
    let first = rig.enabled(Connect::admin(STRANGER, PUBLIC));
    rig.origin.port = 1;
    rig.enabled(Connect::admin(STRANGER, PUBLIC));
    rig.target.move_address("192.0.2.11".parse().unwrap(), Some("192.0.2.99".parse().unwrap()));
    rig.change(|config| {
        config.ports.remove(&0);
        config.ports.insert(2, port("192.0.2.12:4420"));
    });
    assert_eq!(rig.closes(), [(first.queue, CloseReason::PortWithdrawn)]);
    let entries = discover(&mut rig, STRANGER);
    let entries = entries.iter().map(|it| (it[4], text(&it[512..768], ' ')));
    assert_eq!(entries.collect::<Vec<_>>(), [(2, "192.0.2.99"), (3, "192.0.2.12")]);
}

#[test]
fn a_subsystem_is_listed_on_its_ports_and_referrals_follow() {
    let mut rig = Rig::with(two_ports());
    rig.change(|config| {
        config.subsystems[1].ports = Some(vec![1]);
        let address = "[2001:db8::9]:8009".parse().unwrap();
        config.referrals = vec![Referral {
            transport: Transport::Tcp.into(),
            address,
            nqn: DISCOVERY.parse().unwrap(),
            tls: false,
        }];
    });
    // TREQ, and the security type in TSAS.
    let security = |rig: &mut Rig| discover(rig, STRANGER).last().map(|it| (it[3], it[768]));
    assert_eq!(security(&mut rig), Some((0, 0)));
    rig.change(|config| config.referrals[0].tls = true);
    assert_eq!(security(&mut rig), Some((1, 2)));
    let entries = discover(&mut rig, STRANGER);
    let entries =
        entries.iter().map(|it| (it[1], it[2], text(&it[256..512], '\0'), text(&it[512..768], ' ')));
    assert_eq!(entries.collect::<Vec<_>>(), [(1, 2, PUBLIC, "192.0.2.11"), (2, 1, DISCOVERY, "2001:db8::9")]);
}
