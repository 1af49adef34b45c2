use clap::Parser;
use tempfile::TempDir;

use super::*;
use crate::change::{Change, difference};
use crate::config::Settings;
use crate::config::tests::keys::{self as samples, key_folder};

const TOP: &str = "state_dir = 's'\n[[port]]\ntransport = 'kernel'\naddress = '127.0.0.1'\n\
                   [[subsystem]]\nnqn = 'nqn.2026-12.a:db'\n";
const HOST: &str = "[[subsystem.host]]\nnqn = 'nqn.2026-12.a:h'\n";

#[derive(Parser)]
struct Line {
    #[command(subcommand)]
    change: KeyChange,
}

/// The text after `line`, in which `./` is the folder, and the changes that it lists.
fn run(folder: &TempDir, text: &str, line: &str) -> Result<(String, Vec<String>)> {
    let (verb, rest) = line.split_once(' ').unwrap();
    let rest = rest.replace("./", &format!("{}/", folder.path().display()));
    let line = format!("key {verb} nqn.2026-12.a:db nqn.2026-12.a:h {rest}");
    let (change, file) =
        (Change::Key(Line::try_parse_from(line.split(' '))?.change), folder.path().join("f.toml"));
    let old = Settings::outline(&file, text)?;
    let text = change.draft(&file, text, &old)?.text;
    let changes = difference::between(&old.target, &Settings::parse(&file, &text)?.target);
    Ok((text, changes))
}

/// Each step is a command, the host's lines after it, and how its first change begins. A repeat changes nothing.
#[track_caller]
fn assert_steps(start: &str, steps: &[(&str, &str, &str)]) {
    let (folder, mut text) = (key_folder(), format!("{TOP}{start}"));
    for (line, lines, change) in steps {
        let (after, changes) = run(&folder, &text, line).unwrap();
        assert_eq!(
            Vec::from_iter(after.lines().filter(|line| line.contains("_key"))).join("; "),
            lines.replace('\'', "\"")
        );
        assert!(changes[0].starts_with(change), "{line}: {changes:?}");
        assert_eq!(run(&folder, &after, line).unwrap(), (after.clone(), Vec::new()), "{line}");
        text = after;
    }
}

#[test]
fn a_rotation_overlaps_and_keeps_the_controllers_key_in_step() {
    assert_steps(
        "",
        &[
            (
                "add ./d0 --dhchap-ctrl-key-file ./d1",
                "dhchap_key_file = 'd0'; dhchap_ctrl_key_file = 'd1'",
                "allow",
            ),
            (
                "add ./d2 --dhchap-ctrl-key-file ./d3",
                "dhchap_key_file = ['d0', 'd2']; dhchap_ctrl_key_file = ['d1', 'd3']",
                "add a second",
            ),
            ("retire dhchap", "dhchap_key_file = 'd2'; dhchap_ctrl_key_file = 'd3'", "revoke a `dhchap_key`"),
            (
                "add ./d0 --dhchap-ctrl-key-file ./d1",
                "dhchap_key_file = ['d2', 'd0']; dhchap_ctrl_key_file = ['d3', 'd1']",
                "add a second",
            ),
            ("replace ./d2", "dhchap_key_file = 'd2'; dhchap_ctrl_key_file = 'd3'", "revoke"),
            (
                "replace --dhchap-ctrl-key-file ./d1",
                "dhchap_key_file = 'd2'; dhchap_ctrl_key_file = 'd1'",
                "replace a `dhchap_ctrl_key`",
            ),
        ],
    );
    assert_steps(
        HOST,
        &[
            ("add ./t0", "tls_key_file = 't0'", "start using a `tls_key`"),
            (
                "add ./t1 ./d0",
                "tls_key_file = ['t0', 't1']; dhchap_key_file = 'd0'",
                "start using a `dhchap_key`",
            ),
            ("retire tls --newer", "tls_key_file = 't0'; dhchap_key_file = 'd0'", "revoke a `tls_key`"),
        ],
    );
}

#[test]
fn a_key_in_the_configuration_or_in_a_deleted_file_can_be_revoked() {
    let inline = format!("dhchap_key = \"{}\"", samples::DHCHAP[0]);
    let both = format!("{inline}; dhchap_key_file = 'd1'");
    let steps =
        [("add ./d1", &both[..], "add a second"), ("retire dhchap", "dhchap_key_file = 'd1'", "revoke")];
    assert_steps(&format!("{HOST}{inline}\n"), &steps);
    assert_steps(
        &format!("{HOST}tls_key_file = 'gone'\n"),
        &[("replace ./t0", "tls_key_file = 't0'", "replace")],
    );
}

#[test]
fn a_slip_is_refused_and_never_looks_like_a_revocation() {
    let (folder, pair) = (key_folder(), format!("{HOST}dhchap_key_file = ['d0', 'd1']\n"));
    for (start, line, cause) in [
        ("", "replace ./d0", "is not among the hosts"),
        ("", "retire dhchap", "is not among the hosts"),
        (&pair, "retire tls", "has no `tls_key`"),
        (&pair, "add ./d2", "`shunt key retire` one"),
        (HOST, "add ./d0 ./d1", "is one for --dhchap-ctrl-key-file?"),
        (HOST, "add ./d0 --dhchap-ctrl-key-file ./t0", "has a TLS key"),
        (HOST, "add ./d0 --dhchap-ctrl-key-file ./d0", "is the host's own key"),
        (HOST, "add ./none", "cannot be read"),
        (HOST, &format!("add {}", samples::DHCHAP[0]), "name a key's file, not the key"),
    ] {
        let message = format!("{:#}", run(&folder, &format!("{TOP}{start}"), line).unwrap_err());
        assert!(message.contains(cause), "{line}: {message}");
    }
}
