//! The `shunt` command.

#![forbid(unsafe_code)]

mod appliance;
mod change;
mod check;
mod config;
mod connect;
mod control;
mod demo;
mod doctor;
mod flags;
mod health;
mod inquire;
mod key;
mod log;
mod metrics;
mod netlink;
mod output;
mod panics;
mod pmem;
mod port_status;
mod privileges;
mod restart;
mod serve;
mod setup;
mod signals;
mod stats;
mod supervisor;
mod sysfs;
mod tap;
mod text;
mod top;
mod volume;

use std::alloc::System;
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use zeroizing_alloc::ZeroAlloc;

use crate::flags::{Common, File};

/// The text of a key passes through the parsers of TOML and JSON, which wipe nothing. No read or write allocates.
#[global_allocator]
static WIPING: ZeroAlloc<System> = ZeroAlloc(System);

/// A storage appliance that serves NVMe drives over TCP and RDMA.
#[derive(Parser)]
#[command(name = "shunt", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the whole path on a private link, under load
    Demo {
        /// Stop after this long [default: when you quit, or 3 without a terminal]
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: Option<u32>,
    },
    /// Serve until SIGTERM or SIGINT; without a file, one ram namespace on 127.0.0.1
    Serve(File),
    /// Validate a configuration against this machine, and change nothing
    Check(Common),
    #[command(flatten)]
    Setup(setup::Setup),
    #[command(flatten)]
    Change(change::Change),
    /// Make and check keys, and rotate or revoke them in the file and on a running target
    #[command(subcommand)]
    Key(key::KeyCommand),
    /// Inspect a pool of the pmem backend, and change nothing
    #[command(subcommand)]
    Pmem(pmem::PmemCommand),
    /// Create, grow, delete and list the volumes of a drive
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// Watch a running target
    Top(File),
    /// Print a running target's counters
    Stats(Common),
    /// Say what is wrong with a running target, and exit with 1 if anything is
    Health(health::Arguments),
    /// Check this machine's set-up, and print the fix for each fault
    Doctor(Common),
    /// Show the commands that a running target answers, with their timing
    Trace(tap::trace::Arguments),
    /// Write the packets of a running target's xdp ports to a pcap file
    Capture(tap::capture::Arguments),
    /// List the subsystems that any NVMe over Fabrics target offers to this host
    Discover {
        /// An IP address or a name, with a port unless that is 8009
        address: String,
        #[command(flatten)]
        inquiry: inquire::Inquiry,
    },
    /// Describe a subsystem of any NVMe over Fabrics target, and its namespaces
    Identify {
        /// An IP address or a name, with a port unless that is 4420
        address: String,
        /// The subsystem's NQN
        subnqn: shunt_dataplane::config::Nqn,
        #[command(flatten)]
        inquiry: inquire::Inquiry,
    },
    #[command(flatten)]
    Switch(appliance::slots::Switch),
}

// Apart from `Arguments`, as completions would offer even a hidden command.
#[derive(Subcommand)]
enum Hidden {
    /// What the boot image's build and units run
    #[command(subcommand, hide = true)]
    Appliance(appliance::Appliance),
}

fn main() -> ExitCode {
    panics::end_the_process();
    let matches =
        Hidden::augment_subcommands(Arguments::command()).try_get_matches().unwrap_or_else(explain_usage);
    let outcome = privileges::keep_memory_private().and_then(|()| match Hidden::from_arg_matches(&matches) {
        Ok(Hidden::Appliance(command)) => appliance::run(&command),
        Err(_) => run(Arguments::from_arg_matches(&matches).unwrap_or_else(explain_usage).command),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::remark(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// clap quotes the argument that it refuses, which may be a key.
fn explain_usage<T>(error: clap::Error) -> T {
    let message = error.render().to_string();
    if config::redact(&message) == message {
        error.exit();
    }
    message.lines().for_each(output::remark);
    process::exit(error.exit_code())
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Demo { seconds } => demo::run(seconds.map(|seconds| Duration::from_secs(seconds.into()))),
        Command::Serve(file) => serve::run(file.if_any()),
        Command::Check(Common { file, json }) => check::run(file.required()?, json),
        Command::Setup(command) => setup::run(&command),
        Command::Change(change) => change::run(&change),
        Command::Key(command) => key::run(command),
        Command::Pmem(command) => pmem::run(&command),
        Command::Volume(command) => volume::run(&command),
        Command::Top(file) => top::run(file.if_any()),
        Command::Stats(Common { file, json }) => stats::run(file.if_any(), json),
        Command::Health(arguments) => health::run(&arguments),
        Command::Doctor(Common { file, json }) => doctor::run(file.if_any(), json),
        Command::Trace(arguments) => tap::trace::run(&arguments),
        Command::Capture(arguments) => tap::capture::run(&arguments),
        Command::Discover { address, inquiry } => inquire::discover(&address, &inquiry),
        Command::Identify { address, subnqn, inquiry } => inquire::identify(&address, subnqn, &inquiry),
        Command::Switch(command) => appliance::slots::run(&command),
    }
}
