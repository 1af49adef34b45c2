//! Makes network interfaces, and brings them up.

use std::io;

use anyhow::{Context, Result};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

/// Both ends are up, with one queue each.
pub fn add_veth_pair(one: &str, other: &str) -> Result<()> {
    let mut pair = with_one_queue(one);
    let peer = InfoData::Veth(InfoVeth::Peer(with_one_queue(other)));
    pair.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(peer)]));
    request(RouteNetlinkMessage::NewLink(pair), NLM_F_CREATE | NLM_F_EXCL)
        .context("cannot make a veth pair")?;
    [one, other].into_iter().try_for_each(bring_up)
}

fn named(name: &str) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.attributes.push(LinkAttribute::IfName(name.into()));
    link
}

fn with_one_queue(name: &str) -> LinkMessage {
    let mut link = named(name);
    link.attributes.extend([LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)]);
    link
}

pub fn bring_up(name: &str) -> Result<()> {
    let mut link = named(name);
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    request(RouteNetlinkMessage::SetLink(link), 0).with_context(|| format!("cannot bring {name} up"))
}

fn request(message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);

    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.send(&bytes, 0)?;
    let (answer, _) = socket.recv_from_full()?;
    match NetlinkMessage::<RouteNetlinkMessage>::deserialize(&answer).map_err(io::Error::other)?.payload {
        NetlinkPayload::Error(outcome) if outcome.code.is_none() => Ok(()),
        NetlinkPayload::Error(outcome) => Err(outcome.to_io()),
        _ => Err(io::Error::other("the kernel sent no acknowledgement")),
    }
}
