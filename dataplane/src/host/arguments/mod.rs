//! From what a person types to a host's names, keys and target. Internal: the `shunt` command, the fio engine
//! and the benchmarks share it.

mod key_files;
mod name;

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

pub use self::key_files::KeyFiles;
pub use self::name::names;
use super::Error;

pub const IO_PORT: u16 = 4420;
pub const DISCOVERY_PORT: u16 = 8009;

/// At least one address of an IP address or a name, which may have a port.
pub fn resolve(address: &str, default_port: u16) -> Result<Vec<SocketAddr>, Error> {
    let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    let found = match bare.parse::<IpAddr>() {
        Ok(ip) => return Ok(vec![SocketAddr::new(ip, default_port)]),
        Err(_) if address.contains(':') => address.to_socket_addrs(),
        Err(_) => (address, default_port).to_socket_addrs(),
    };
    match found.map(Vec::from_iter) {
        Ok(found) if found.is_empty() => Err(Error::Setup(format!("`{address}` has no address"))),
        Ok(found) => Ok(found),
        Err(error) => Err(Error::Setup(format!("cannot use `{address}` as an address: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_optional_in_both_families() {
        let found = ["127.0.0.1", "127.0.0.1:9", "::1", "[::1]", "[::1]:9"]
            .map(|address| resolve(address, 8009).unwrap()[0].to_string());
        assert_eq!(found, ["127.0.0.1:8009", "127.0.0.1:9", "[::1]:8009", "[::1]:8009", "[::1]:9"]);
    }
}
