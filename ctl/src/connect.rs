//! What a Linux host runs to connect.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use shunt_dataplane::config::keys::HostKeys;
use shunt_dataplane::config::{Config, Nqn, PortConfig, Transport};

use crate::config::keys::{CONTROLLER, DHCHAP, TLS};

/// One `nvme connect`.
pub struct Command {
    transport: Transport,
    pub line: String,
}

/// One for each way in: every allowed host of every subsystem, through every port that takes it.
pub fn commands<'a>(config: &'a Config) -> impl Iterator<Item = Command> {
    config.subsystems.iter().flat_map(move |subsystem| {
        let hosts = match subsystem.allow_any_host {
            true => [None].into_iter().chain(subsystem.host_keys.keys().map(Some)).collect::<Vec<_>>(),
            false => subsystem.hosts.iter().map(Some).collect(),
        };
        let through_ports = move |host: Option<&'a Nqn>| {
            let ports = config.ports.iter().enumerate().filter(|(index, _)| subsystem.is_on(*index));
            let keys = host.and_then(|host| subsystem.host_keys.get(host));
            ports.filter_map(move |(_, port)| {
                let options = Credentials::new(port, &subsystem.nqn, keys)?.options();
                Some(Command {
                    transport: port.host_transport(),
                    line: line(port, &subsystem.nqn, host, &options),
                })
            })
        };
        hosts.into_iter().flat_map(through_ports)
    })
}

/// What goes before these commands.
pub fn invitation(commands: &[Command]) -> String {
    let modules = modules(commands.iter().map(|command| command.transport.name()));
    let all = if modules.len() > 1 { "-a " } else { "" };
    format!("To connect a Linux host, run this on it as root, after `modprobe {all}{}`:", modules.join(" "))
}

/// The kernel's modules for these transports, each once.
pub fn modules<'a>(transports: impl Iterator<Item = &'a str>) -> Vec<String> {
    BTreeSet::from_iter(transports).into_iter().map(|transport| format!("nvme-{transport}")).collect()
}

/// As one word for a shell.
pub fn quote(nqn: &str) -> String {
    shlex::try_quote(nqn).expect("an NQN holds no NUL").into_owned()
}

fn line(port: &PortConfig, subsystem: &Nqn, host: Option<&Nqn>, options: &str) -> String {
    let address: IpAddr = match port.address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    };
    let host = host.map(|host| format!(" --hostnqn {}", quote(host.as_str()))).unwrap_or_default();
    let note = if address == port.address { "" } else { "  # or another of this machine's addresses" };
    let (transport, port, subsystem) = (port.host_transport().name(), port.port, quote(subsystem.as_str()));
    format!("nvme connect -t {transport} -a {address} -s {port} -n {subsystem}{host}{options}{note}")
}

/// How a Linux host presents its keys: each option of `nvme connect`, the target's setting, and the host's file.
pub struct Credentials(Vec<(&'static str, &'static str, String)>);

impl Credentials {
    /// None if the port would not let the host in.
    pub fn new(port: &PortConfig, subsystem: &Nqn, keys: Option<&HostKeys>) -> Option<Self> {
        let counts = keys.map_or([0; 3], |keys| [keys.tls.len(), keys.dhchap.len(), keys.dhchap_ctrl.len()]);
        let options = [
            ("--tls --tls-key", TLS, "tls"),
            ("--dhchap-secret", DHCHAP, "dhchap"),
            ("--dhchap-ctrl-secret", CONTROLLER, "ctrl"),
        ];
        // A host may have other keys in each subsystem, and an NQN makes no name for a file.
        let stem = format!("/etc/nvme/shunt-{:08x}", crc32c::crc32c(subsystem.as_str().as_bytes()));
        let used = options.into_iter().zip(counts).filter(|(_, count)| *count > 0);
        let files =
            used.map(|((option, [setting, _], name), _)| (option, setting, format!("{stem}-{name}.key")));
        (port.tls == (counts[0] > 0)).then(|| Self(files.collect()))
    }

    /// For a shell, each after a space.
    pub fn options(&self) -> String {
        self.0.iter().map(|(option, _, file)| format!(" {option} \"$(cat {file})\"")).collect()
    }

    /// Each after the setting that has its key on the target.
    pub fn files(self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.into_iter().map(|(_, setting, file)| (setting, file))
    }
}

#[cfg(test)]
mod tests {
    use shunt_dataplane::config::TransportConfig;

    use super::*;
    use crate::config::defaults;

    fn lines(config: &Config) -> Vec<String> {
        commands(config).map(|command| command.line).collect()
    }

    #[test]
    fn the_invitation_names_the_module_of_each_transport_once() {
        let mut config = defaults::target();
        let said = |config: &Config| invitation(&Vec::from_iter(commands(config)));
        config.ports.push(config.ports[0].clone());
        assert!(said(&config).ends_with("`modprobe nvme-tcp`:"));
        config.ports[1].transport = TransportConfig::Rdma;
        assert!(said(&config).ends_with("`modprobe -a nvme-rdma nvme-tcp`:"));
    }

    #[test]
    fn each_allowed_host_gets_a_line_and_a_closed_subsystem_none() {
        let mut config = defaults::target();
        let open = "nvme connect -t tcp -a 127.0.0.1 -s 4420 -n nqn.2026-12.org.example:shunt-ram";
        assert_eq!(lines(&config), [open]);

        config.subsystems[0].allow_any_host = false;
        assert_eq!(commands(&config).count(), 0);

        config.subsystems[0].hosts = ["a", "b"].map(defaults::example_nqn).into();
        let expected =
            ["a", "b"].map(|host| format!("{open} --hostnqn nqn.2026-12.org.example:shunt-{host}"));
        assert_eq!(lines(&config), expected);
    }

    #[test]
    fn a_shell_reads_an_odd_name_back_unchanged() {
        let nqn: Nqn = "nqn.2026-12.org.example:$(id);'`x`*".parse().unwrap();
        let port = PortConfig { address: Ipv4Addr::UNSPECIFIED.into(), ..defaults::target().ports.remove(0) };
        let line = line(&port, &nqn, None, "").replacen("nvme", "echo", 1);
        let echoed = std::process::Command::new("sh").args(["-c", &line]).output().unwrap().stdout;
        assert_eq!(
            String::from_utf8(echoed).unwrap(),
            format!("connect -t tcp -a 127.0.0.1 -s 4420 -n {nqn}\n")
        );
    }
}
