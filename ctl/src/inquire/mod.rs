//! `shunt discover` and `shunt identify`: ask any NVMe/TCP or NVMe/RDMA target what it has.

mod keys;
mod report;

use std::net::SocketAddr;

use anyhow::{Result, bail};
use clap::Args;
use shunt_dataplane::host::arguments::{DISCOVERY_PORT, IO_PORT, names, resolve};
use shunt_dataplane::host::{self, Error, Link, Nqn, Options, Status, Subsystem};
use uuid::Uuid;

use crate::output;

#[derive(Args)]
pub struct Inquiry {
    /// What to connect with
    #[arg(long, short, default_value = "tcp", value_parser = ["tcp", "rdma"])]
    transport: String,
    /// This host's NQN [default: /etc/nvme/hostnqn, or else one made from its id]
    #[arg(long, value_name = "NQN")]
    hostnqn: Option<Nqn>,
    /// This host's id [default: /etc/nvme/hostid, or else the UUID in its NQN, or else a random one]
    #[arg(long, value_name = "UUID")]
    hostid: Option<Uuid>,
    #[command(flatten)]
    keys: keys::KeyFlags,
    /// The longest wait for any one answer
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=3600))]
    timeout: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn discover(address: &str, inquiry: &Inquiry) -> Result<()> {
    let log = inquiry.ask(address, DISCOVERY_PORT, Nqn::discovery(), host::discover)?;
    inquiry.print(report::discovery_json(&log), report::discovery(&log))
}

pub fn identify(address: &str, subsystem: Nqn, inquiry: &Inquiry) -> Result<()> {
    let Subsystem { controller, namespaces, .. } =
        inquiry.ask(address, IO_PORT, subsystem.clone(), host::identify)?;
    let json = report::subsystem_json(&subsystem, &controller, &namespaces);
    inquiry.print(json, report::subsystem(&subsystem, &controller, &namespaces))
}

impl Inquiry {
    /// Tries each address of a name until one takes the connection.
    fn ask<T>(
        &self,
        address: &str,
        default_port: u16,
        subsystem: Nqn,
        question: fn(Link, SocketAddr, &Options) -> Result<T, Error>,
    ) -> Result<T> {
        let (host, id) = names(self.hostnqn.clone(), self.hostid)?;
        let mut options = Options::new(host, id.into_bytes(), subsystem);
        options.timeout_ms = self.timeout * 1000;
        for warning in self.keys.apply(&mut options)? {
            output::remark(&format!("warning: {warning}"));
        }
        let is_rdma = self.transport == "rdma";
        let mut targets = resolve(address, default_port)?.into_iter().peekable();
        loop {
            let target = targets.next().expect("there is at least one, and the last ends the loop");
            match question(if is_rdma { Link::rdma() } else { Link::kernel() }, target, &options) {
                Ok(answer) => return Ok(answer),
                Err(Error::Connection(_)) if targets.peek().is_some() => {}
                Err(error @ Error::Closed) if is_rdma => bail!("{target}: {error}"),
                Err(error) => bail!("{target}: {error}{}", hint(&error, &options)),
            }
        }
    }

    fn print(&self, json: serde_json::Value, lines: Vec<String>) -> Result<()> {
        if self.json { output::print(format!("{json:#}").lines()) } else { output::print(lines) }
    }
}

fn hint(error: &Error, options: &Options) -> String {
    match error {
        Error::Failed { status, .. } if status.code() == Status::CONNECT_INVALID_HOST => {
            let or = if options.tls_key.is_none() { "; one that has a TLS key must come by TLS" } else { "" };
            format!(": this host is {}, and --hostnqn names another{or}", options.host)
        }
        Error::Authentication(_) if options.dhchap_key.is_none() => ": give --dhchap-key-file".into(),
        Error::Failed { status, .. } if status.code() == Status::CONNECT_INVALID_PARAMETERS => {
            format!(": {} is probably not served there", options.subsystem)
        }
        Error::Closed if options.tls_key.is_none() => {
            ": if the port takes only TLS, give --tls-key-file".into()
        }
        Error::Tls(_) => format!(": is that the key of {}? The target's log may say more", options.host),
        _ => String::new(),
    }
}
