//! The host's end.

use super::group::Exponent;
use super::message::{self, Message};
use super::proof::{Challenge, Terms};
use super::{Failure, Group, ensure};
use crate::Nqn;
use crate::keys::{Hash, HostKeys, Secret};

/// One transaction.
pub struct Prover {
    host: Nqn,
    subsystem: Nqn,
    keys: HostKeys,
    transaction: u16,
    state: State,
    /// The last move was to send.
    has_sent: bool,
}

enum State {
    New,
    Negotiated,
    /// With the hash, and the response that the controller owes if it was challenged.
    Replied(Hash, Option<Secret>),
    Ended(Result<(), Failure>),
}

pub enum Move {
    Send(Vec<u8>),
    Receive,
    End(Result<(), Failure>),
}

impl Prover {
    pub fn new(host: Nqn, subsystem: Nqn, keys: HostKeys, transaction: u16) -> Self {
        Self { host, subsystem, keys, transaction, state: State::New, has_sent: false }
    }

    /// Known before the controller has been told of it.
    pub fn failure(&self) -> Option<Failure> {
        if let State::Ended(outcome) = self.state { outcome.err() } else { None }
    }

    /// The next move, once the last has been made. `received` is what that brought.
    pub fn next_move(&mut self, received: &[u8]) -> Move {
        if let State::Ended(outcome) = self.state {
            return Move::End(outcome);
        }
        if self.keys.dhchap.is_empty() {
            return Move::End(Err(Failure::NoKey));
        }
        if std::mem::take(&mut self.has_sent) {
            return Move::Receive;
        }
        self.has_sent = true;
        self.answer(received).unwrap_or_else(|failure| {
            self.state = State::Ended(Err(failure));
            match failure {
                Failure::Refused(_) => Move::End(Err(failure)),
                _ => self.send(&Message::Failure2(failure.code())),
            }
        })
    }

    fn send(&self, message: &Message) -> Move {
        Move::Send(message.to_bytes(self.transaction))
    }

    fn answer(&mut self, received: &[u8]) -> Result<Move, Failure> {
        let state = std::mem::replace(&mut self.state, State::Ended(Ok(())));
        if let State::New = state {
            let hashes = &Vec::from_iter(self.keys.hashes().map(Hash::id));
            let groups = &Vec::from_iter(self.keys.groups().map(Group::id));
            self.state = State::Negotiated;
            return Ok(self.send(&Message::Negotiate { hashes, groups }));
        }
        match (Message::parse(received)?, state) {
            (Message::Failure1(explanation), _) => Err(Failure::Refused(explanation)),
            _ if message::transaction(received) != Some(self.transaction) => Err(Failure::Payload),
            (Message::Challenge { hash, group, challenge, public }, State::Negotiated) => {
                let hash = self.keys.hashes().find(|it| it.id() == hash).ok_or(Failure::Hash)?;
                let group = self.keys.groups().find(|it| it.id() == group).ok_or(Failure::Group)?;
                self.reply(hash, group, &challenge, public)
            }
            (Message::Success1 { hash_len, .. }, State::Replied(hash, _)) if hash_len != hash.size() => {
                Err(Failure::Payload)
            }
            (Message::Success1 { .. }, State::Replied(_, None)) => Ok(Move::End(Ok(()))),
            (Message::Success1 { response, .. }, State::Replied(_, Some(owed))) => {
                ensure(Secret::from(response.ok_or(Failure::NoResponse)?) == owed, Failure::WrongResponse)?;
                Ok(self.send(&Message::Success2))
            }
            _ => Err(Failure::Turn),
        }
    }

    fn reply(
        &mut self,
        hash: Hash,
        group: Group,
        theirs: &Challenge,
        public: &[u8],
    ) -> Result<Move, Failure> {
        ensure(theirs.value.len() == hash.size(), Failure::Payload)?;
        let exponent = Exponent::new(group);
        let (shared, transaction) = (exponent.shared_secret(public)?, self.transaction);
        let terms = Terms { host: &self.host, subsystem: &self.subsystem, transaction, hash, shared };
        let response = &terms.host_response(&self.keys.dhchap[0], theirs);
        let ours = self.keys.dhchap_ctrl.first().map(|key| (key, Challenge::new(hash)));
        self.state =
            State::Replied(hash, ours.as_ref().map(|(key, ours)| terms.controller_response(key, ours)));
        let challenge = ours.map(|(_, ours)| ours);
        Ok(self.send(&Message::Reply { response, challenge, public: &exponent.public_value() }))
    }
}
