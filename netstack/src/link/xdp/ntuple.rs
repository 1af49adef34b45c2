//! A NIC's steering rules, through the ioctls behind `ethtool -N`.

#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};

use super::{Nic, sys};
use crate::link::steering::{Listing, Rule, RuleTable};

const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_GRXCLSRLCNT: u32 = 0x2e;
const ETHTOOL_GRXCLSRULE: u32 = 0x2f;
const ETHTOOL_GRXCLSRLALL: u32 = 0x30;
const ETHTOOL_SRXCLSRLDEL: u32 = 0x31;
const ETHTOOL_SRXCLSRLINS: u32 = 0x32;
const ETH_FLAG_NTUPLE: u32 = 1 << 27;
const TCP_V4_FLOW: u32 = 1;
const TCP_V6_FLOW: u32 = 5;
const RX_CLS_LOC_SPECIAL: u32 = 1 << 31;
const RX_CLS_LOC_ANY: u32 = u32::MAX;
const FIELDS: usize = 52;

/// `struct ethtool_rx_flow_spec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct FlowSpec {
    flow_type: u32,
    /// The source and destination addresses, and then the ports.
    fields: [u8; FIELDS],
    extension: [u32; 5],
    mask: [u8; FIELDS],
    extension_mask: [u32; 5],
    ring: u64,
    location: u32,
}

/// `struct ethtool_rxnfc`, with room for `PLACES` locations.
#[repr(C)]
struct Request<const PLACES: usize> {
    command: u32,
    flow_type: u32,
    data: u64,
    spec: FlowSpec,
    count: u32,
    places: [u32; PLACES],
}

impl<const PLACES: usize> Request<PLACES> {
    fn new(command: u32, spec: FlowSpec) -> Self {
        Self { command, flow_type: 0, data: 0, spec, count: 0, places: [0; PLACES] }
    }
}

/// More rules than any NIC's table holds.
const MAX_LISTED: usize = 65_536;

impl FlowSpec {
    fn at(location: u32) -> Self {
        let (fields, extension) = ([0; FIELDS], [0; 5]);
        Self { flow_type: 0, fields, extension, mask: fields, extension_mask: extension, ring: 0, location }
    }

    fn of(rule: Rule, location: u32) -> Self {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let ends = [rule.remote, rule.local];
        let bytes = [ends.map(octets).concat(), ends.map(|end| end.port().to_be_bytes()).concat()].concat();
        let flow_type = if rule.local.is_ipv6() { TCP_V6_FLOW } else { TCP_V4_FLOW };
        let mut spec = Self { flow_type, ring: rule.queue.into(), ..Self::at(location) };
        spec.fields[..bytes.len()].copy_from_slice(&bytes);
        spec.mask[..bytes.len()].fill(0xff);
        spec
    }

    /// None unless it takes exactly one TCP connection to a queue.
    fn rule(&self) -> Option<Rule> {
        let v6 = self.flow_type == TCP_V6_FLOW;
        let len = if v6 { 16 } else { 4 };
        let end = |index: usize| {
            let (ip, port) = (&self.fields[index * len..], &self.fields[2 * len + 2 * index..]);
            let ip =
                if v6 { IpAddr::from(*ip.first_chunk::<16>()?) } else { (*ip.first_chunk::<4>()?).into() };
            Some(SocketAddr::new(ip, u16::from_be_bytes(*port.first_chunk()?)))
        };
        let rule = Rule { remote: end(0)?, local: end(1)?, queue: self.ring.try_into().ok()? };
        let ours = Self::of(rule, self.location);
        ((ours.flow_type, ours.mask) == (self.flow_type, self.mask)).then_some(rule)
    }
}

/// The table of a NIC that has `ntuple` on.
pub struct Ntuple {
    /// Not its name, which may pass to another interface.
    index: u32,
}

impl Ntuple {
    pub fn of(nic: &Nic) -> Option<Self> {
        let mut value = [ETHTOOL_GFLAGS, 0];
        // SAFETY: this command fills in a `struct ethtool_value`, which is two words.
        unsafe { sys::ask_interface(&nic.name, libc::SIOCETHTOOL, value.as_mut_ptr().cast()) }.ok()?;
        let mut table = Self { index: nic.index };
        (value[1] & ETH_FLAG_NTUPLE != 0 && table.list().is_ok_and(|it| it.size > 0)).then_some(table)
    }

    fn send<const PLACES: usize>(&self, request: &mut Request<PLACES>) -> io::Result<()> {
        assert!(request.count as usize <= PLACES);
        let name = nix::net::if_::if_indextoname(self.index)?;
        // SAFETY: our commands take a `struct ethtool_rxnfc`, and write at most `count` locations behind it.
        unsafe {
            sys::ask_interface(&name.to_string_lossy(), libc::SIOCETHTOOL, (&raw mut *request).cast())?
        };
        Ok(())
    }

    fn ask(&self, command: u32, spec: FlowSpec) -> io::Result<FlowSpec> {
        let mut request = Request::<0>::new(command, spec);
        self.send(&mut request).map(|()| request.spec)
    }
}

/// Asks for exactly as many rules as there are: mlx5 fails a request for more.
fn list(send: impl Fn(&mut Request<MAX_LISTED>) -> io::Result<()>) -> io::Result<Listing> {
    let mut request = Request::new(ETHTOOL_GRXCLSRLCNT, FlowSpec::at(0));
    send(&mut request)?;
    let counted = request.data as u32;
    (request.command, request.count) = (ETHTOOL_GRXCLSRLALL, request.count.min(MAX_LISTED as u32));
    send(&mut request)?;
    Ok(Listing {
        // Drivers give the size with one answer or the other.
        size: (request.data as u32 & !RX_CLS_LOC_SPECIAL).max(counted & !RX_CLS_LOC_SPECIAL),
        taken: request.places.iter().take(request.count as usize).copied().collect(),
        chooses: counted & RX_CLS_LOC_SPECIAL != 0,
    })
}

impl RuleTable for Ntuple {
    fn list(&mut self) -> io::Result<Listing> {
        list(|request| self.send(request))
    }

    fn get(&mut self, place: u32) -> Option<Rule> {
        self.ask(ETHTOOL_GRXCLSRULE, FlowSpec::at(place)).ok()?.rule()
    }

    fn insert(&mut self, place: Option<u32>, rule: Rule) -> io::Result<u32> {
        let spec = FlowSpec::of(rule, place.unwrap_or(RX_CLS_LOC_ANY));
        Ok(self.ask(ETHTOOL_SRXCLSRLINS, spec)?.location)
    }

    fn remove(&mut self, place: u32) -> io::Result<()> {
        self.ask(ETHTOOL_SRXCLSRLDEL, FlowSpec::at(place)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    fn rule(local: &str, remote: &str) -> Rule {
        Rule { local: local.parse().unwrap(), remote: remote.parse().unwrap(), queue: 3 }
    }

    #[test]
    fn the_layouts_are_those_of_the_kernels_header() {
        macro_rules! constants {
            ($($name:ident),*) => { vec![$((stringify!($name).to_owned(), $name as usize)),*] };
        }
        let mut facts = constants![
            ETHTOOL_GFLAGS,
            ETHTOOL_GRXCLSRLCNT,
            ETHTOOL_GRXCLSRULE,
            ETHTOOL_GRXCLSRLALL,
            ETHTOOL_SRXCLSRLDEL,
            ETHTOOL_SRXCLSRLINS,
            ETH_FLAG_NTUPLE,
            TCP_V4_FLOW,
            TCP_V6_FLOW,
            RX_CLS_LOC_SPECIAL,
            RX_CLS_LOC_ANY
        ];
        facts.push(("sizeof(struct ethtool_rxnfc)".into(), size_of::<Request<0>>()));
        let fields = offset_of!(Request<0>, spec.fields);
        let offsets = [
            ("data", offset_of!(Request<0>, data)),
            ("fs.flow_type", offset_of!(Request<0>, spec.flow_type)),
            ("fs.h_u.tcp_ip4_spec.ip4src", fields),
            ("fs.h_u.tcp_ip4_spec.ip4dst", fields + 4),
            ("fs.h_u.tcp_ip4_spec.psrc", fields + 8),
            ("fs.h_u.tcp_ip4_spec.pdst", fields + 10),
            ("fs.h_u.tcp_ip6_spec.ip6src", fields),
            ("fs.h_u.tcp_ip6_spec.ip6dst", fields + 16),
            ("fs.h_u.tcp_ip6_spec.psrc", fields + 32),
            ("fs.h_u.tcp_ip6_spec.pdst", fields + 34),
            ("fs.m_u", offset_of!(Request<0>, spec.mask)),
            ("fs.ring_cookie", offset_of!(Request<0>, spec.ring)),
            ("fs.location", offset_of!(Request<0>, spec.location)),
            ("rule_cnt", offset_of!(Request<0>, count)),
            ("rule_locs", offset_of!(Request<0>, places)),
        ];
        facts.extend(offsets.map(|(field, at)| (format!("offsetof(struct ethtool_rxnfc, {field})"), at)));
        let mut source = "#include <stddef.h>\n#include <linux/ethtool.h>\n".to_owned();
        source.extend(facts.iter().map(|(c, ours)| format!("_Static_assert({c} == {ours}, \"{c}\");\n")));
        // The build needs a C compiler and these headers too.
        let compiler = Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn();
        let mut compiler = compiler.unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }

    #[test]
    fn a_driver_that_lists_no_fewer_rules_than_it_is_asked_for_is_read() {
        for places in [&[][..], &[3, 1023]] {
            let listing = list(|request| {
                if request.command == ETHTOOL_GRXCLSRLCNT {
                    request.count = places.len() as u32;
                    return Ok(());
                }
                let asked = places.get(..request.count as usize).ok_or(io::ErrorKind::InvalidInput)?;
                request.places[..asked.len()].copy_from_slice(asked);
                request.data = 1024;
                Ok(())
            });
            let Listing { size, taken, chooses } = listing.unwrap();
            assert_eq!((size, Vec::from_iter(taken), chooses), (1024, places.to_vec(), false));
        }
    }

    #[test]
    fn only_a_rule_for_one_whole_connection_reads_as_ours() {
        let v4 = rule("192.0.2.10:4420", "192.0.2.2:258");
        assert_eq!(FlowSpec::of(v4, 0).fields[..13], [192, 0, 2, 2, 192, 0, 2, 10, 1, 2, 0x11, 0x44, 0]);
        for rule in [v4, rule("[2001:db8::10]:4420", "[2001:db8::2]:258")] {
            let spec = FlowSpec::of(rule, 7);
            assert_eq!(spec.rule(), Some(rule));
            let mut any_source = spec;
            any_source.mask[..4].fill(0);
            let udp = FlowSpec { flow_type: spec.flow_type + 1, ..spec };
            let extended = FlowSpec { flow_type: spec.flow_type | 1 << 31, ..spec };
            let (drops, to_a_vf) = (FlowSpec { ring: u64::MAX, ..spec }, FlowSpec { ring: 1 << 32, ..spec });
            assert!([any_source, udp, extended, drops, to_a_vf].iter().all(|other| other.rule().is_none()));
        }
    }
}
