//! A connection's life, from its host's request to the end of its queue pair.

use std::net::SocketAddr;
use std::sync::Arc;

use shunt_fabric::rdma::{Reject, Request};
use shunt_nvme_spec::Completion;

use super::State;
use crate::messages::{Offence, Report};
use crate::rdma::placement::{Claim, depth_for};
use crate::rdma::system::{Event, Id, PairShape, Parameters, QueuePair};
use crate::rdma::verbs::MAX_PIECES;
use crate::rdma::{Arrival, News, Token};

pub(super) struct Link {
    pub claim: Claim,
    pair: Arc<QueuePair>,
    /// Until it has been accepted.
    request: Option<Request>,
    is_down: bool,
}

impl State {
    pub(super) fn on_request(
        &mut self,
        Event { token: listener, private_data, peer_reads, child, .. }: Event,
    ) {
        let (mut id, token) = (child.expect("a request has an id"), self.new_token());
        id.set_token(token);
        let (Some(peer), id) = (id.peer(), Arc::new(id)) else { return };
        let offered = Request::parse(&private_data, peer_reads).and_then(|request| {
            self.offer(&id, (listener, token), peer, request, peer_reads).ok_or(Reject::NoResources)
        });
        if let Err(reject) = offered {
            id.reject(&reject.to_wire());
            self.reports.offer(Report::Dropped { peer, offence: Offence::Rejected(reject) });
        }
    }

    /// Makes a queue pair, and asks a core whether it will have it.
    fn offer(
        &mut self,
        id: &Arc<Id>,
        (listener, token): (Token, Token),
        peer: SocketAddr,
        request: Request,
        peer_reads: u8,
    ) -> Option<()> {
        let mut listeners =
            self.watches.iter().filter_map(|(&local, watch)| Some((local, watch.listening.as_ref()?)));
        let (local, listening) = listeners.find(|(_, listening)| listening.token == listener)?;
        let (device, opened) = (listening.device, self.devices[listening.device].as_ref()?);
        let depth = depth_for(request.size, opened.domain.attributes.max_qp_wr.max(1) as u32);
        let claim = self.placement.claim(device, opened.room, peer.ip(), depth)?;
        let shape = PairShape {
            token,
            depth,
            pieces: MAX_PIECES,
            inline: size_of::<Completion>() as u32,
            peer_reads,
        };
        let pair = match QueuePair::new(id, &opened.queues[claim.core], &shape) {
            Ok(pair) => pair,
            Err(error) => {
                self.placement.release(claim);
                self.refusal =
                    Some(format!("cannot make a queue pair on {}: {error}", opened.domain.device.name()));
                return None;
            }
        };
        let arrival = Arrival {
            token,
            device,
            number: pair.number(),
            pair: pair.sender(),
            limits: pair.limits,
            local,
            peer,
        };
        self.cores[claim.core].send(News::Arrived(Box::new(arrival)));
        self.links.insert(token, Link { claim, pair, request: Some(request), is_down: false });
        Some(())
    }

    pub(super) fn accept(&mut self, token: Token) {
        let Some(link) = self.links.get_mut(&token).filter(|link| !link.is_down) else { return };
        let private_data = &link.request.take().expect("it is accepted once").acceptance();
        // A host reads nothing of ours.
        let parameters =
            Parameters { private_data, inbound_reads: 0, outbound_reads: link.pair.limits.reads as u8 };
        match link.pair.id.accept(&parameters) {
            Ok(()) => link.pair.shorten_pauses(),
            Err(_) => self.hang_up(token),
        }
    }

    pub(super) fn hang_up(&mut self, token: Token) {
        if let Some(link) = self.links.get_mut(&token).filter(|link| !link.is_down) {
            link.is_down = true;
            link.pair.hang_up();
            self.cores[link.claim.core].send(News::Down(token));
        }
    }

    pub(super) fn on_flushed(&mut self, token: Token) {
        self.hang_up(token);
        if let Some(link) = self.links.get(&token) {
            self.cores[link.claim.core].send(News::Flushed(token));
        }
    }

    /// The core has let go of the queue pair, so this is the last reference.
    pub(super) fn destroy(&mut self, token: Token) {
        let Some(Link { claim, pair, request, .. }) = self.links.remove(&token) else { return };
        if request.is_some() {
            pair.id.reject(&Reject::NoResources.to_wire());
        }
        drop(Arc::into_inner(pair).expect("the core has let go"));
        self.placement.release(claim);
        self.cores[claim.core].send(News::Gone(token));
        if !self.watches.values().flat_map(|watch| &watch.listening).any(|it| it.device == claim.device) {
            self.withdraw_unused();
        }
    }
}
