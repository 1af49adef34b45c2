//! `shunt host-setup`

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;
use shunt_dataplane::config::{Nqn, SubsystemConfig};
use shunt_dataplane::stats::Snapshot;

use super::Report;
use crate::config::Settings;
use crate::connect::{self, Credentials, quote};
use crate::control::{self, Request};
use crate::flags::Common;

/// The kernel reconnects a path that it has had. One that is down at boot is tried again by systemd.
const SCRIPT: &str = r#"#!/bin/sh
# Run this once as root on the host, which needs nvme-cli and systemd.
set -e
mkdir -p /etc/nvme /etc/modules-load.d
for module in @MODULES@; do echo "$module" > "/etc/modules-load.d/$module.conf"; done
cat > /etc/nvme/@NAME@.sh <<'END'
#!/bin/sh
# Connects each path that is missing, and fails if one still is.
status=0
connect() {
    transport=$1 subsystem=$2 address=$3 port=$4
    shift 4
    for controller in /sys/class/nvme/nvme*; do
        [ "$(cat "$controller/subsysnqn" 2>/dev/null)" = "$subsystem" ] || continue
        [ "$(cat "$controller/transport")" = "$transport" ] || continue
        case "$(cat "$controller/address")," in "traddr=$address,trsvcid=$port,"*)
            # One that was connected by hand would give up after ten minutes.
            echo -1 > "$controller/ctrl_loss_tmo" || status=1
            return ;;
        esac
    done
    # With -1, I/O waits for ever for a target that is away, and does not fail.
    nvme connect -t "$transport" -n "$subsystem" -a "$address" -s "$port" --ctrl-loss-tmo=-1 --reconnect-delay=2 "$@" || status=1
}
@PATHS@
exit $status
END
cat > /etc/systemd/system/@NAME@.service <<'END'
[Unit]
Description=Connect to shunt's disks
Wants=network-online.target remote-fs-pre.target
After=network-online.target systemd-modules-load.service
Before=remote-fs-pre.target
StartLimitIntervalSec=0

[Service]
ExecStart=/bin/sh /etc/nvme/@NAME@.sh
RemainAfterExit=yes
Restart=on-failure
RestartSec=5

[Install]
WantedBy=multi-user.target
END
modprobe -a @MODULES@
systemctl daemon-reload
systemctl enable @NAME@.service
systemctl restart @NAME@.service
# In /etc/fstab, give these disks the options _netdev,nofail,x-systemd.device-timeout=0"#;

#[derive(Args)]
pub struct HostSetup {
    /// A host's NQN, for all that it may use, or a subsystem's
    nqn: Nqn,
    /// Where the host reaches a port that listens on 0.0.0.0 or ::; may be repeated
    #[arg(long = "address", value_name = "ADDRESS")]
    addresses: Vec<IpAddr>,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Serialize)]
struct Way<'a> {
    subsystem: &'a str,
    transport: &'static str,
    address: IpAddr,
    port: u16,
    #[serde(skip)]
    options: String,
}

impl HostSetup {
    pub(super) fn run(&self) -> Result<Report> {
        let (nqn, settings) = (&self.nqn, Settings::load(Some(self.common.file.required()?))?);
        let all = &settings.target.subsystems;
        let host = Some(nqn).filter(|_| all.iter().all(|subsystem| subsystem.nqn != *nqn));
        let is_meant = |own: &&SubsystemConfig| match host {
            Some(host) => own.allow_any_host || own.hosts.contains(host),
            None => own.nqn == *nqn,
        };
        let (mut ways, mut key_files) = (Vec::new(), BTreeSet::new());
        for subsystem in all.iter().filter(is_meant) {
            ensure!(
                host.is_some() || subsystem.allow_any_host || subsystem.host_keys.is_empty(),
                "hosts of {nqn} have keys of their own: give the host's NQN instead"
            );
            let keys = host.and_then(|host| subsystem.host_keys.get(host));
            for (index, port) in
                settings.target.ports.iter().enumerate().filter(|(index, _)| subsystem.is_on(*index))
            {
                let Some(credentials) = Credentials::new(port, &subsystem.nqn, keys) else { continue };
                let way = |address| Way {
                    subsystem: subsystem.nqn.as_str(),
                    transport: port.host_transport().name(),
                    address,
                    port: port.port,
                    options: credentials.options(),
                };
                ways.extend(self.addresses_of(&settings, index)?.into_iter().map(way));
                key_files.extend(credentials.files().map(|file| (file, &subsystem.nqn)));
            }
        }
        ensure!(!ways.is_empty(), "no subsystem is called {nqn}, or admits it: see `shunt host allow`");

        let identity = host.map(|host| format!(" --hostnqn {}", quote(host.as_str()))).unwrap_or_default();
        let line = |Way { subsystem, transport, address, port, options }: &Way| {
            format!("connect {transport} {} {address} {port}{identity}{options}", quote(subsystem))
        };
        // A script for another target, or for just one of a host's subsystems, must not replace this one.
        let name = format!("shunt-{:08x}", crc32c::crc32c(format!("{nqn} {}", ways[0].subsystem).as_bytes()));
        let mut warnings = Vec::new();
        if host.is_some_and(|host| all.iter().all(|subsystem| !subsystem.hosts.contains(host))) {
            warnings.push(format!("{nqn} is not in the file, so it is taken for a host's name"));
        }
        for ((setting, file), subsystem) in &key_files {
            warnings.push(format!(
                "the script has no key: copy the `{setting}` for {subsystem} to {file} on the host"
            ));
        }
        let paths: Vec<_> = ways.iter().map(line).collect();
        let modules = connect::modules(ways.iter().map(|way| way.transport));
        let script = SCRIPT
            .replace("@NAME@", &name)
            .replace("@MODULES@", &modules.join(" "))
            .replace("@PATHS@", &paths.join("\n"))
            + "\n";
        let json = json!({"host": host.map(Nqn::as_str), "paths": ways, "script": script});
        Ok(Report { lines: script.lines().map(String::from).collect(), warnings, json })
    }

    fn addresses_of(&self, settings: &Settings, index: usize) -> Result<Vec<IpAddr>> {
        let port = &settings.target.ports[index];
        let (name, address) = (port.label(), port.address);
        if port.xdp().is_some_and(|xdp| xdp.dhcp) {
            let unknown = || format!("port {name} has no address from DHCP yet");
            let stats: Snapshot =
                control::call(&settings.control_socket, Request::Stats).with_context(unknown)?;
            let leased = stats.ports.get(index).and_then(|port| port.address.parse::<IpAddr>().ok());
            return Ok(vec![leased.filter(|leased| !leased.is_unspecified()).with_context(unknown)?]);
        }
        if !address.is_unspecified() {
            return Ok(vec![address]);
        }
        let given: Vec<_> =
            self.addresses.iter().copied().filter(|own| own.is_ipv4() == address.is_ipv4()).collect();
        ensure!(
            !given.is_empty(),
            "port {name} listens on every address: give the host's way in with --address"
        );
        Ok(given)
    }
}
