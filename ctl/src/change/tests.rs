use clap::Parser;

use super::*;

const UUID: &str = "0f01fb42-9f7f-4856-b0b3-51e60b8de349";
const PORT: &str = "[[port]]\nname = \"a\"\ntransport = \"kernel\"\naddress = \"127.0.0.1\"\n";
pub const TWO: &str = r#"
[[subsystem]] # first
nqn = "nqn.2026-12.a:db"

# The disks

# Scratch
[[subsystem.namespace]]
backend = "ram"
size = "1MiB"   # small

[[subsystem.host]]
nqn = "nqn.2026-12.a:host"

[[subsystem.namespace]]
backend = "file"
path = "db.img"

# Another
[[subsystem]]
nqn = "nqn.2026-12.a:other"
# The end
"#;

#[derive(Parser)]
struct Line {
    #[command(subcommand)]
    change: Change,
}

pub fn try_edit(text: &str, line: &str) -> Result<String> {
    let line = format!("shunt {}", line.replace("DB", "nqn.2026-12.a:db"));
    let folder = tempfile::tempdir()?;
    let state = format!("state_dir = {:?}\n", folder.path());
    let (file, text) = (Path::new("/etc/x/f.toml"), format!("{state}{text}{PORT}"));
    let change = Line::try_parse_from(line.split(' '))?.change;
    let edited = change.draft(file, &text, &Settings::parse(file, &text)?)?.text;
    Settings::parse(file, &edited)?;
    Ok(edited.replace(PORT, "").replace(&state, ""))
}

/// Also checks that a second time changes nothing.
#[track_caller]
pub fn edit(text: &str, line: &str) -> String {
    let edited = try_edit(text, line).unwrap();
    assert_eq!(try_edit(&edited, line).unwrap(), edited);
    edited
}

#[test]
fn an_addition_goes_into_its_own_subsystem_with_its_identity() {
    let entry = format!(
        "\n[[subsystem.namespace]]\nnsid = 3\nuuid = \"{UUID}\"\nbackend = \"null\"\nsize = \"1G\"\n\
         read_only = true\nhosts = [\"nqn.2026-12.a:host\"]\n\n# Another"
    );
    let line = "namespace add DB --backend NULL --size 1G --read-only --host nqn.2026-12.a:host --uuid";
    assert_eq!(edit(TWO, &format!("{line} {UUID}")), TWO.replace("\n# Another", &entry));
    assert!(edit(TWO, "namespace add DB --backend nvme --pci 5e:00.0").contains("nsid = 3\nuuid = "));
    assert_eq!(edit(TWO, "namespace add DB --backend file --path /etc/x/db.img"), TWO);
}

#[test]
fn a_removal_pins_the_later_nsids_and_takes_only_its_own_comments() {
    let own = "\n# Scratch\n[[subsystem.namespace]]\nbackend = \"ram\"\nsize = \"1MiB\"   # small\n";
    let expected = TWO.replace(own, "").replace("\"db.img\"\n", "\"db.img\"\nnsid = 2\n");
    assert_eq!(edit(TWO, "namespace remove DB 1"), expected);
}

#[test]
fn a_changed_value_keeps_its_comment() {
    assert_eq!(edit(TWO, "namespace resize DB 1 2MiB"), TWO.replace("1MiB", "2MiB"));
    let set = edit(TWO, "ana set DB --port a --group 2 inaccessible").replace("ible\"", "ible\" # why");
    assert_eq!(
        edit(&set, "ana set DB --port a --group 2 Optimized"),
        set.replace("inaccessible", "optimized")
    );
    assert_eq!(edit(TWO, "ana set DB --port a optimized"), TWO);
}

#[test]
fn hosts_come_and_go_in_either_way_of_writing_tables() {
    let inline = "subsystem = [{ nqn = \"nqn.2026-12.a:db\", host = [{ nqn = \"nqn.2026-12.a:host\" }] }]\n";
    for text in [TWO, inline] {
        let allowed = edit(text, "host allow DB nqn.2026-12.a:new");
        let revoked = edit(&allowed, "host revoke DB nqn.2026-12.a:host");
        assert!(revoked.contains("a:new") && !revoked.contains("a:host"), "{revoked}");
        assert!(edit(&revoked, "namespace add DB --backend ram --size 1M --nsid 9").contains("nsid = 9"));
    }
}

#[test]
fn a_port_can_join_an_interface_that_has_a_backup() {
    let add = |name: &str, address: &str| {
        format!(
            "port add {name} --transport xdp --interface eth8 --backup-interface eth9 --address {address}"
        )
    };
    let both = edit(&edit(TWO, &add("x", "198.51.100.1/24")), &add("y", "198.51.100.2/24"));
    assert_eq!(both.matches("backup_interface = \"eth9\"").count(), 2);
}

#[test]
fn what_cannot_be_meant_is_refused() {
    let open = TWO.replace("# first", "\nallow_any_host = true");
    for (line, cause) in [
        ("namespace resize DB 1 512KiB", "would lose data"),
        ("namespace resize DB 1 1048577", "whole number"),
        ("namespace resize DB 7 1G", "is not there"),
        ("namespace add DB --backend ram --size 2M --nsid 1", "other settings"),
        ("namespace add DB --backend ram", "size: is missing"),
        ("namespace remove nqn.2026-12.a:typo 1", "has no subsystem"),
        ("host revoke DB nqn.2026-12.a:host", "admits every host"),
        ("ana set DB --port b inaccessible", "no port is called"),
    ] {
        let message = format!("{:#}", try_edit(&open, line).unwrap_err());
        assert!(message.contains(cause), "{line}: {message}");
    }
}

#[test]
fn the_encoding_and_the_line_ending_are_kept() {
    assert_eq!(file::encode_like(b"\xef\xbb\xbfa\r\n", "b\n").unwrap(), b"\xef\xbb\xbfb\r\n");
    assert_eq!(file::encode_like(b"\xff\xfea\0\n\0", "b\n").unwrap(), b"\xff\xfeb\0\n\0");
    assert_eq!(file::encode_like(b"# caf\xe9\n", "b\n"), None);
}
