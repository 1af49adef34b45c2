use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::serve::load;
use crate::support::{NQN, RAM, Site, eventually};
use crate::terminal::Terminal;

const TOP: &str = "top -c shunt.toml";

/// Both histograms have their percentiles, and the row of all cores has IOPS.
pub fn shows_load(screen: &str) -> bool {
    let all = screen
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .find(|row| row.first() == Some(&"all"));
    all.is_some_and(|row| row.get(3).is_some_and(|iops| *iops != "0")) && screen.matches("% p50").count() == 2
}

#[test]
fn it_shows_load_follows_a_resize_and_outlasts_a_restart() {
    let site = Site::new(RAM);
    let target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    let load = load(&site);
    terminal.wait_until(shows_load);
    terminal.tmux("send-keys Down");
    terminal.wait_for(&["latency, CPU "]);
    terminal.tmux("resize-window -x 132 -y 40");
    terminal.wait_until(|screen| screen.lines().nth(39).is_some_and(|line| line.contains("quit")));

    load.stop().unwrap();
    terminal.wait_for(&["Read  p50 -"]);
    target.stop(Signal::SIGTERM).success();
    terminal.wait_for(&["Waiting for the target"]);
    let _target = site.serve();
    terminal.wait_for(&["IOPS"]);
    terminal.tmux("send-keys q");
    terminal.assert_left_cleanly();
}

#[test]
fn a_frozen_target_is_marked_and_ctrl_c_still_works() {
    let site = Site::new(RAM);
    let target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    terminal.wait_for(&["IOPS"]);
    target.signal(Signal::SIGSTOP);
    terminal.wait_for(&["NO ANSWER"]);
    terminal.tmux("send-keys C-c");
    terminal.assert_left_cleanly();
}

#[test]
fn sigterm_restores_the_terminal() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    terminal.wait_for(&["IOPS"]);
    kill(Pid::from_raw(terminal.shunt_pid()), Signal::SIGTERM).unwrap();
    terminal.assert_left_cleanly();
}

#[test]
fn it_ends_when_its_terminal_does() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    terminal.wait_for(&["IOPS"]);
    let status = format!("/proc/{}/status", terminal.shunt_pid());
    drop(terminal);
    eventually(|| {
        fs::read_to_string(&status).ok().filter(|status| !status.contains("zombie")).map_or(Ok(()), Err)
    });
}

#[test]
fn it_needs_a_target_and_a_terminal() {
    let site = Site::new(RAM);
    site.run(TOP).assert_refused(&["no shunt is running"]);
    let _target = site.serve();
    site.run(TOP).assert_refused(&["needs a terminal", "shunt stats"]);
}

#[test]
fn its_tables_show_a_host_on_kernel_sockets_and_are_searched_and_frozen() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    let load = load(&site);
    terminal.wait_until(shows_load);
    terminal.wait_for(&["p99.99", "net ", "drive 0%"]);
    terminal.tmux("send-keys Tab");
    terminal.wait_for(&["Ctrls", "nqn.2026-12.org.example:tester", "From 127.0.0.1"]);
    terminal.tmux("send-keys Right / a d m i n Enter");
    terminal.wait_for(&["1 of 1, 2 hidden", "Congestion window"]);
    terminal.tmux("send-keys 4");
    terminal.wait_for(&["8.00 MiB", "latency, NSID 1"]);
    terminal.tmux("send-keys 5");
    terminal.wait_for(&["No namespace is on an NVMe drive."]);
    terminal.tmux("send-keys 6");
    terminal.wait_for(&["Ring full", "kernel"]);
    terminal.tmux("send-keys 7 f");
    terminal.wait_for(&["FROZEN", "connected to"]);
    load.stop().unwrap();
    terminal.tmux("send-keys ?");
    terminal.wait_for(&["Freeze the figures"]);
    terminal.tmux("send-keys Space f 2 C-l");
    terminal.wait_for(&["No host is connected.", "1 Overview"]);
    terminal.tmux("send-keys q");
    terminal.assert_left_cleanly();
}

#[test]
fn a_serial_line_with_no_size_gets_ascii_at_80_by_24() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let Some(terminal) = Terminal::open_after(&site, "export TERM=vt220; stty rows 0 cols 0", TOP) else {
        return;
    };
    let load = load(&site);
    let screen = terminal.wait_until(|screen| shows_load(screen) && screen.contains("q quit"));
    load.stop().unwrap();
    assert!(screen.is_ascii() && !has_colour(&terminal), "{screen}");
    terminal.tmux("send-keys q");
    terminal.assert_left_cleanly();
}

#[test]
fn no_color_is_obeyed() {
    for (setting, is_coloured) in [("unset NO_COLOR", true), ("export NO_COLOR=1", false)] {
        let site = Site::new(RAM);
        let _target = site.serve();
        let Some(terminal) = Terminal::open_after(&site, setting, TOP) else { return };
        // Only bars have colour, and an idle target has none.
        let load = load(&site);
        terminal.wait_until(shows_load);
        load.stop().unwrap();
        assert_eq!(has_colour(&terminal), is_coloured);
    }
}

#[test]
fn a_limit_that_holds_a_load_is_named_there_and_in_stats() {
    let site = Site::new(RAM);
    let _target = site.serve();
    let Some(terminal) = Terminal::open(&site, TOP) else { return };
    let load = load(&site);
    site.run(&format!("limit namespace {NQN} 1 --max-iops 200 -c shunt.toml")).success();
    terminal.wait_for(&["! NSID 1 of", "is held to 200 IOPS"]);
    load.stop().unwrap();
    assert!(site.stats()["limits"][0]["held"].as_u64().unwrap() > 0);
    let report = site.run("stats -c shunt.toml").success();
    assert!(report.contains("Commands held") && report.contains("200 IOPS"), "{report}");
}

fn has_colour(terminal: &Terminal) -> bool {
    terminal.tmux("capture-pane -p -e").contains("38;5;")
}
