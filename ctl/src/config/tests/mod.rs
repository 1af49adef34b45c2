use std::fs;

use shunt_dataplane::config::{BackendConfig, Drive, Interface, TransportConfig, XdpConfig};

use super::*;

pub mod keys;
mod limits;
mod paths;
mod ports;
mod reference;
mod released;

const MANUAL: &str = include_str!("../../../../docs/configuration.md");
const SECRET: &str = "c2VjcmV0IHNlY3JldCBzZWNyZXQgc2VjcmV0";

const FULL: &str = r#"cores = [1, 3]
state_dir = "state"
control_socket = "/run/x.sock"
[[port]]
transport = "xdp"
interface = "eth1"
address = "192.0.2.10/24"
gateway = "192.0.2.1"
[[port]]
transport = "kernel"
address = "127.0.0.1"
port = 4421
tls = false
[[subsystem]]
nqn = "nqn.2026-12.org.example:db"
serial = "DB 1"
[[subsystem.host]]
nqn = "nqn.2026-12.org.example:host"
[[subsystem.namespace]]
backend = "nvme"
pci = "0000:5e:00.0"
[[subsystem.namespace]]
backend = "file"
path = "db.img"
nsid = 7
uuid = "0f01fb42-9f7f-4856-b0b3-51e60b8de349"
[[subsystem.namespace]]
backend = "ram"
size = "256MiB"
block_size = 4096
"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Settings> {
    Settings::read(&Source::new(Path::new("/etc/x/f.toml"), bytes.as_ref()))
}

fn edited(old: &str, new: &str) -> String {
    assert_eq!(FULL.matches(old).count(), 1, "{old}");
    FULL.replace(old, new)
}

#[track_caller]
fn assert_refused(text: &str, start: &str) {
    let message = read(text).unwrap_err().to_string();
    assert!(message.starts_with(&format!("/etc/x/f.toml:{start}")), "wanted {start:?}, got {message:?}");
    assert!(!message.contains('\n'), "{message}");
}

/// Each case is the text to replace, its replacement, and how the error starts.
#[track_caller]
fn assert_edits_refused(cases: &[(&str, &str, &str)]) {
    cases.iter().for_each(|(old, new, start)| assert_refused(&edited(old, new), start));
}

#[test]
fn every_key_reaches_the_target() {
    let Settings { target, control_socket, warnings, .. } = read(FULL).unwrap();
    assert_eq!((target.cores, target.state_dir), (vec![1, 3], Some("/etc/x/state".into())));
    assert_eq!((control_socket, warnings), ("/run/x.sock".into(), vec![]));

    let gateway = Some([192, 0, 2, 1].into());
    let xdp = XdpConfig { gateway, ..XdpConfig::new(Interface::Name("eth1".into()), 24) };
    let ports: Vec<_> =
        target.ports.into_iter().map(|p| (p.transport, p.address, p.port, p.discovery_port)).collect();
    assert_eq!(ports[0], (TransportConfig::Xdp(xdp), [192, 0, 2, 10].into(), 4420, 8009));
    assert_eq!(ports[1], (TransportConfig::Kernel, [127, 0, 0, 1].into(), 4421, 8009));

    let subsystem = &target.subsystems[0];
    assert_eq!(
        (subsystem.nqn.as_str(), subsystem.serial.as_deref()),
        ("nqn.2026-12.org.example:db", Some("DB 1"))
    );
    assert_eq!(
        (subsystem.allow_any_host, subsystem.hosts[0].as_str()),
        (false, "nqn.2026-12.org.example:host")
    );
    let namespaces: Vec<_> =
        subsystem.namespaces.iter().map(|n| (n.nsid, n.block_size, n.backend.clone())).collect();
    let drive = Drive::Pci("5e:00.0".parse().unwrap());
    assert_eq!(namespaces[0], (1, None, BackendConfig::Nvme { drive, sgl: true, nsid: None }));
    assert_eq!(namespaces[1], (7, None, BackendConfig::File { path: "/etc/x/db.img".into(), size: None }));
    assert_eq!(namespaces[2], (3, Some(4096), BackendConfig::Ram { size: 256 << 20 }));
    assert_eq!(subsystem.namespaces[1].uuid.unwrap().as_u128(), 0x0f01fb42_9f7f_4856_b0b3_51e60b8de349);
}

#[test]
fn a_drive_may_be_named_by_serial_and_a_nic_by_mac() {
    let text = edited("pci = \"0000:5e:00.0\"", "serial = \"S64\"\nsgl = false")
        .replace("eth1", "02-AB-00:00:00:0f");
    let target = read(text).unwrap().target;
    assert_eq!(
        target.subsystems[0].namespaces[0].backend,
        BackendConfig::Nvme { drive: Drive::Serial("S64".into()), sgl: false, nsid: None }
    );
    let TransportConfig::Xdp(xdp) = &target.ports[0].transport else { panic!("not xdp") };
    assert_eq!(xdp.interface, Interface::Mac([2, 0xab, 0, 0, 0, 15]));
}

#[test]
fn a_file_means_the_same_however_it_was_saved_or_spelt() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{FULL}").encode_utf16().flat_map(unit).collect();
    let variants: [Vec<u8>; _] = [
        format!("\u{feff}{}", FULL.replace('\n', "\r\n")).into(),
        FULL.replace('\n', "\r").trim_end().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"# caf\xe9\n", FULL.as_bytes()].concat(),
        edited("\"xdp\"", "' XDP'").replace("256MiB", "256 mib").replace("0000:5e", "5E").into(),
        edited(
            "[[subsystem.host]]\nnqn = \"nqn.2026-12.org.example:host\"",
            "host = [{ nqn = \"nqn.2026-12.org.example:host\" }]",
        )
        .into(),
    ];
    for variant in variants {
        assert_eq!(read(&variant).unwrap().target, read(FULL).unwrap().target);
    }
    assert_refused(&edited("4421", "0").replace('\n', "\r\n"), "12: port: 0 is not within");
}

#[test]
fn an_unknown_key_gets_advice() {
    assert_edits_refused(&[
        ("address = \"127", "adress = \"127", "11: adress: unknown key: did you mean `address`?"),
        ("block_size", "Block-Size", "30: Block-Size: unknown key: did you mean `block_size`?"),
        ("[[subsystem.host]]", "[[subsystem.hosts]]", "17: hosts: unknown key: did you mean `host`?"),
        ("[[subsystem.host]]", "[[host]]", "17: host: unknown key: did you mean [[subsystem.host]]?"),
        ("tls = false", "cores = [2]", "13: cores: unknown key: it belongs at the top"),
        ("nsid = 7", "allow_any_host = true", "25: allow_any_host: unknown key: it belongs in [[subsystem]]"),
        ("tls = false", "zzz.y = 1", "13: zzz: unknown key: the keys here are transport, "),
    ]);
}

#[test]
fn bad_syntax_and_shapes_are_located() {
    assert_edits_refused(&[
        ("\"eth1\"", "eth1", "6: interface: "),
        ("tls = false", "port = 1", "13: port: duplicate key"),
        ("[[subsystem]]", "[subsystem]", "14: subsystem: begin each with the line [[subsystem]]"),
        ("transport = \"kernel\"\n", "", "9: transport: is missing from this [[port]]"),
        ("size = \"256MiB\"\n", "", "27: size: is missing"),
        ("pci = \"0000:5e:00.0\"\n", "", "19: pci: is missing"),
        ("4421", "\"4421\"", "12: port: must be a whole number, without quotes"),
        ("false", "0", "13: tls: must be true or false"),
        ("[1, 3]", "1", "1: cores: must be a list"),
        ("\"DB 1\"", "1", "16: serial: must be text"),
    ]);
    assert!(read(edited("\"eth1\"", "“eth1”")).unwrap_err().to_string().contains("curly quotes"));
    assert_refused("", "1: port: the file needs at least one [[port]]");
    assert_refused(&"[[port]]\n".repeat(65), "65: port: at most 64");
}

#[test]
fn bad_values_are_located() {
    assert_edits_refused(&[
        ("[1, 3]", "[1,\n-3]", "2: cores: -3 is not within 0 to 1023"),
        ("[1, 3]", "[]", "1: cores: name at least one"),
        ("\"state\"", "\"~/state\"", "2: state_dir: `~` is not expanded"),
        ("x.sock", &"x".repeat(103), "3: control_socket: a socket's path has at most 107"),
        (
            "\"kernel\"",
            "\"kernl\"",
            "10: transport: \"kernl\" is not one of xdp, kernel, rdma: did you mean \"kernel\"?",
        ),
        ("eth1", "../eth1", "6: interface: \"../eth1\" is not"),
        ("eth1", "\\u001b[2J", "6: interface: \"\\u{1b}[2J\" is not"),
        ("10/24", "10", "7: address: \"192.0.2.10\" is not \"dhcp\" or an address with its prefix"),
        ("10/24", "10/33", "7: address: \"192.0.2.10/33\" is not"),
        ("10/24", "255/24", "7: address: 192.0.2.255/24 is not an address that a host"),
        ("2.1\"", "3.1\"", "8: gateway: 192.0.3.1 is not a host within 192.0.2.10/24"),
        ("2.1\"", "2.10\"", "8: gateway: is shunt's own"),
        ("127.0.0.1", "127.0.0.1/8", "11: address: a kernel port takes"),
        ("127.0.0.1", "224.0.0.1", "11: address: hosts cannot connect"),
        ("tls = false", "interface = \"lo\"", "13: interface: is only for"),
        ("4421", "65536", "12: port: 65536 is not within 1 to 65535"),
        ("nqn.2026-12.org.example:db", "db", "15: nqn: an NQN starts with"),
        ("2026-12.org.example:db", "2014-08.org.nvmexpress.discovery", "15: nqn: this name is reserved"),
        ("DB 1", &"9".repeat(21), "16: serial: "),
        ("5e:00.0", "5e:00", "21: pci: "),
        ("5e:00.0\"", "5e:00.0\"\nserial = \"S\"", "22: serial: name the drive by"),
        ("5e:00.0\"", "5e:00.0\"\nsize = 512", "22: size: is not for backend = \"nvme\""),
        ("5e:00.0\"", "5e:00.0\"\ndrive_nsid = 0", "22: drive_nsid: 0 is not within"),
        ("nsid = 7", "drive_nsid = 7", "25: drive_nsid: is not for backend = \"file\""),
        ("db.img", "", "24: path: is empty"),
        ("db.img", "caf\u{fffd}", "24: path: is not UTF-8"),
        ("nsid = 7", "nsid = 1025", "25: nsid: 1025 is not within 1 to 1024"),
        ("0f01fb42-9f7f-4856-b0b3-51e60b8de349", &"0".repeat(32), "26: uuid: "),
        ("256MiB", "1,5G", "29: size: \"1,5G\" is not a size"),
        ("256MiB", "6KiB", "29: size: 6144 bytes are not a whole number of 4096-byte blocks"),
        ("4096", "1024", "30: block_size: must be 512 or 4096"),
    ]);
}

#[test]
fn what_is_not_built_is_refused() {
    assert_edits_refused(&[
        ("\"kernel\"", "\"rdma\"", "11: address: an rdma port takes an address that its RDMA device's"),
        ("\"nvme\"", "\"volume\"\nname = \"v m\"", "21: name: a volume's name has"),
        ("\"file\"", "\"volume\"", "24: path: is not for backend = \"volume\""),
    ]);
}

#[test]
fn a_secret_is_never_echoed_wherever_it_is_pasted() {
    let key = format!("DHHC-1:00:{SECRET}=:");
    let mut lines =
        vec![key.clone(), format!("{SECRET}=:"), format!("\"{key}\" = 1"), format!("tls_key = {key}")];
    let keys = schema::ALL.iter().flat_map(|schema| schema.keys).chain(&["dhchap"]);
    lines.extend(keys.map(|name| format!("{name} = \"{key}\"")));
    for (line, at) in lines.iter().flat_map(|line| (0..FULL.lines().count()).map(move |at| (line, at))) {
        let mut text: Vec<_> = FULL.lines().collect();
        text[at] = line;
        let message = read(text.join("\n")).unwrap_err().to_string();
        assert!(!message.contains(&SECRET[..8]), "{message}");
    }
}

#[test]
fn what_must_be_unique_names_both_lines() {
    let namespace = "[[subsystem]]\nnqn = \"nqn.2026-12.org.example:b\"\n[[subsystem.namespace]]\nbackend";
    for (more, start) in [
        (
            "[[subsystem]]\nnqn = \"nqn.2026-12.org.example:db\"",
            "32: nqn: nqn.2026-12.org.example:db is already used on line 15",
        ),
        (
            "[[subsystem]]\nnqn = \"nqn.2026-12.org.example:b\"\nserial = \"DB 1\"",
            "33: serial: this serial number is already used on line 16",
        ),
        (
            "[[subsystem.host]]\nnqn = \"nqn.2026-12.org.example:host\"",
            "32: nqn: nqn.2026-12.org.example:host is already used on line 18",
        ),
        ("nsid = 7", "31: nsid: NSID 7 is already used on line 25"),
        (
            "uuid = \"0F01FB429F7F4856B0B351E60B8DE349\"",
            "31: uuid: 0f01fb42-9f7f-4856-b0b3-51e60b8de349 is already used on line 26",
        ),
        (
            &format!("{namespace} = \"nvme\"\npci = \"5E:00.0\""),
            "35: pci: this drive is already used on line 21",
        ),
        (
            &format!("{namespace} = \"file\"\npath = \"/etc/x/./db.img\""),
            "35: path: this file is already used on line 24",
        ),
        (
            "[[port]]\ntransport = \"kernel\"\naddress = \"0.0.0.0\"\nport = 4421",
            "34: port: 0.0.0.0:4421 is taken by the address on line 11",
        ),
        (
            "[[port]]\ntransport = \"kernel\"\naddress = \"192.0.2.10\"",
            "33: address: 192.0.2.10 is on line 7 too",
        ),
    ] {
        assert_refused(&format!("{FULL}{more}"), start);
    }
    assert_edits_refused(&[
        ("[1, 3]", "[1, 1]", "1: cores: CPU 1 is already used"),
        (
            "nsid = 7",
            "nsid = 3",
            "27: nsid: NSID 3, which this entry gets from its position, is already used on line 25",
        ),
    ]);
}

#[test]
fn a_link_does_not_hide_a_shared_file() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::write(at("a"), "").unwrap();
    fs::hard_link(at("a"), at("b")).unwrap();
    std::os::unix::fs::symlink(".", at("here")).unwrap();
    for (first, second) in [("a", "b"), ("new", "here/new")] {
        let more = format!("[[subsystem.namespace]]\nbackend = \"file\"\npath = {:?}", at(second));
        assert_refused(
            &(edited("\"db.img\"", &format!("{:?}", at(first))) + &more),
            "33: path: this file is already",
        );
    }
}

#[test]
fn a_subsystem_that_is_useless_or_wider_open_than_it_looks_gets_a_warning() {
    let text = edited("serial = \"DB 1\"", "allow_any_host = true")
        + "[[subsystem]]\nnqn = \"nqn.2026-12.org.example:b\"";
    let warnings = read(text).unwrap().warnings;
    let expected = ["16: allow_any_host: every host", "32: nqn: no host", "32: nqn: hosts will see no disk"];
    assert_eq!(warnings.len(), expected.len());
    assert!(warnings.iter().zip(expected).all(|(warning, part)| warning.contains(part)), "{warnings:?}");
}

#[test]
fn each_place_of_the_data_plane_has_a_line() {
    let spots = read(FULL).unwrap().spots.unwrap();
    for (place, expected) in [
        (Place::Cores, "1: cores"),
        (Place::StateDir, "2: state_dir"),
        (Place::Port(0), "6: interface"),
        (Place::Port(1), "11: address"),
        (Place::Namespace { subsystem: 0, namespace: 1 }, "24: path"),
    ] {
        assert_eq!(spots.of(place).unwrap().to_string(), format!("/etc/x/f.toml:{expected}"));
    }
}

#[test]
fn any_damage_is_read_or_refused_with_a_line() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut bytes = FULL.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, byte) =
                (random.usize(..bytes.len() - 8), random.choice(b"[]{}\"'=.,/#\\\n\r\0\xff09a ").unwrap());
            bytes.splice(at..at + random.usize(..8), [*byte]);
        }
        if let Err(error) = read(&bytes) {
            let message = error.to_string();
            assert!(message.split(':').nth(1).unwrap().parse::<usize>().is_ok(), "{message}");
        }
    }
}

#[test]
fn the_manual_names_every_key_and_its_example_is_valid() {
    for key in schema::ALL.iter().flat_map(|schema| schema.keys) {
        assert!(MANUAL.contains(&format!("`{key}`")) || MANUAL.contains(&format!("{key}]]`")), "{key}");
    }
    let example = MANUAL.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(read(example).unwrap().warnings, Vec::<String>::new());
}
