//! Questions to the kernel over netlink, each with one answer.

use std::io;
use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const HEADER: usize = size_of::<libc::nlmsghdr>();
const ATTRIBUTE_HEADER: usize = size_of::<libc::nlattr>();

/// Returns the answer's body, which is empty for an acknowledgement. A request that has no other answer needs
/// `NLM_F_ACK` among its `flags`.
pub(super) fn ask(protocol: SockProtocol, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<u8>> {
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    let (len, flags) = ((HEADER + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
    let sequence_and_sender = [0; 8];
    let header = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_sender];
    send(socket.as_raw_fd(), &[&header.concat(), body].concat(), MsgFlags::empty())?;
    let mut answer = [0; 8192];
    let len = recv(socket.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    let body = answer.get(HEADER..len).ok_or(io::ErrorKind::InvalidData)?;
    if answer[4..6] != (libc::NLMSG_ERROR as u16).to_ne_bytes() {
        return Ok(body.to_vec());
    }
    match i32::from_ne_bytes(*body.first_chunk().ok_or(io::ErrorKind::InvalidData)?) {
        0 => Ok(Vec::new()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (ATTRIBUTE_HEADER + value.len()) as u16;
    let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(super) fn find_attribute<const N: usize>(mut attributes: &[u8], wanted: u16) -> io::Result<[u8; N]> {
    while let Some(&[a, b, c, d]) = attributes.first_chunk()
        && let len = usize::from(u16::from_ne_bytes([a, b]))
        && let Some(value) = attributes.get(ATTRIBUTE_HEADER..len)
    {
        if u16::from_ne_bytes([c, d]) == wanted {
            return value.try_into().map_err(|_| io::ErrorKind::InvalidData.into());
        }
        attributes = attributes.get(len.next_multiple_of(4)..).unwrap_or_default();
    }
    Err(io::ErrorKind::NotFound.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_is_found_behind_padding_and_not_in_a_message_cut_short() {
        let message = [attribute(1, &[9]), attribute(6, &3u64.to_ne_bytes())].concat();
        assert_eq!(message[..8], [&5u16.to_ne_bytes()[..], &1u16.to_ne_bytes(), &[9, 0, 0, 0]].concat());
        assert_eq!(find_attribute(&message, 6).map(u64::from_ne_bytes).unwrap(), 3);
        assert!((0..message.len()).all(|len| find_attribute::<8>(&message[..len], 6).is_err()));
    }
}
