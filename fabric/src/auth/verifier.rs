//! The controller's end.

use super::group::Exponent;
use super::message::{self, Message};
use super::proof::{Challenge, Terms};
use super::{Failure, Group, ensure};
use crate::Nqn;
use crate::keys::{DhchapKey, Hash, HostKeys, Secret};

/// One queue's transactions. After a failure it takes no other, so a connection has one guess.
#[derive(Clone)]
pub struct Verifier {
    host: Nqn,
    subsystem: Nqn,
    transaction: u16,
    state: State,
    /// What waits for an Authentication Receive.
    unread: Option<Vec<u8>>,
}

#[derive(Clone)]
enum State {
    Idle,
    Challenged {
        hash: Hash,
        challenge: Challenge,
        exponent: Exponent,
    },
    /// The host has this key. The transaction ends when it has read that, and has answered if it is mutual.
    Convinced {
        key: DhchapKey,
        is_mutual: bool,
    },
    Failed(Failure),
}

/// How a transaction has ended, as both ends now know.
pub enum Verdict {
    Proven(DhchapKey),
    Failed,
}

impl Verifier {
    pub fn new(host: Nqn, subsystem: Nqn) -> Self {
        Self { host, subsystem, transaction: 0, state: State::Idle, unread: None }
    }

    pub fn failure(&self) -> Option<Failure> {
        if let State::Failed(failure) = self.state { Some(failure) } else { None }
    }

    /// Takes the data of an Authentication Send. This may take many milliseconds.
    pub fn take(&mut self, bytes: &[u8], keys: &HostKeys) -> Option<Verdict> {
        if self.failure().is_some() {
            return None;
        }
        self.answer(bytes, keys).unwrap_or_else(|failure| {
            self.state = State::Failed(failure);
            self.transaction = message::transaction(bytes).unwrap_or(self.transaction);
            self.unread = Some(Message::Failure1(failure.code()).to_bytes(self.transaction));
            matches!(failure, Failure::Refused(_)).then_some(Verdict::Failed)
        })
    }

    /// The data for an Authentication Receive.
    pub fn unread(&self) -> Option<&[u8]> {
        self.unread.as_deref()
    }

    pub fn mark_read(&mut self) -> Option<Verdict> {
        self.unread = None;
        match &self.state {
            State::Convinced { key, is_mutual: false } => self.conclude(key.clone()),
            State::Failed(_) => Some(Verdict::Failed),
            _ => None,
        }
    }

    fn conclude(&mut self, key: DhchapKey) -> Option<Verdict> {
        self.state = State::Idle;
        Some(Verdict::Proven(key))
    }

    fn answer(&mut self, bytes: &[u8], keys: &HostKeys) -> Result<Option<Verdict>, Failure> {
        let (message, transaction) = (Message::parse(bytes)?, message::transaction(bytes).unwrap_or(0));
        let is_same = ensure(transaction == self.transaction, Failure::Payload);
        match (message, std::mem::replace(&mut self.state, State::Idle)) {
            (Message::Failure2(explanation), _) => return Err(Failure::Refused(explanation)),
            // A host that has given up on a transaction begins another.
            (Message::Negotiate { hashes, groups }, _) => {
                self.transaction = transaction;
                self.challenge(hashes, groups, keys)?;
            }
            _ if self.unread.is_some() => return Err(Failure::Turn),
            (
                Message::Reply { response, challenge: theirs, public },
                State::Challenged { hash, challenge, exponent },
            ) => {
                is_same?;
                let is_reflected = theirs.as_ref().is_some_and(|theirs| theirs.value == challenge.value);
                ensure(response.len() == hash.size(), Failure::Payload)?;
                ensure(!is_reflected, Failure::Reflected)?;
                let shared = exponent.shared_secret(public)?;
                let terms = Terms { host: &self.host, subsystem: &self.subsystem, transaction, hash, shared };
                let (key, proof) = judge(&terms, keys, &challenge, response, theirs.as_ref())?;
                let success = Message::Success1 { hash_len: hash.size(), response: proof.as_deref() };
                self.unread = Some(success.to_bytes(transaction));
                self.state = State::Convinced { key, is_mutual: proof.is_some() };
            }
            (Message::Success2, State::Convinced { key, .. }) => return is_same.map(|()| self.conclude(key)),
            _ => return Err(Failure::Turn),
        }
        Ok(None)
    }

    fn challenge(&mut self, hashes: &[u8], groups: &[u8], keys: &HostKeys) -> Result<(), Failure> {
        // By default the hash is as strong as the key, if the host offers that.
        let fitting = keys.dhchap.first().ok_or(Failure::NoKey)?.transform;
        let hash = (fitting.into_iter().chain(keys.hashes()))
            .find(|hash| hashes.contains(&hash.id()) && keys.hashes().any(|allowed| allowed == *hash))
            .ok_or(Failure::Hash)?;
        let group = keys.groups().find(|group| groups.contains(&group.id())).ok_or(Failure::Group)?;
        let (challenge, exponent) = (Challenge::new(hash), Exponent::new(group));
        let (public, copy) = (&exponent.public_value(), challenge.clone());
        let message = Message::Challenge { hash: hash.id(), group: group.id(), challenge: copy, public };
        self.unread = Some(message.to_bytes(self.transaction));
        self.state = State::Challenged { hash, challenge, exponent };
        Ok(())
    }
}

/// The key that made the host's response, and the response to its challenge if it has one.
fn judge(
    terms: &Terms,
    keys: &HostKeys,
    ours: &Challenge,
    response: &[u8],
    theirs: Option<&Challenge>,
) -> Result<(DhchapKey, Option<Secret>), Failure> {
    let response = Secret::from(response);
    let position = keys.dhchap.iter().position(|key| terms.host_response(key, ours) == response);
    let position = position.ok_or(Failure::WrongResponse)?;
    let own = keys.dhchap_ctrl.get(position).or(keys.dhchap_ctrl.last()).ok_or(Failure::NoControllerKey);
    let proof = theirs.map(|theirs| own.map(|own| terms.controller_response(own, theirs))).transpose()?;
    Ok((keys.dhchap[position].clone(), proof))
}

impl HostKeys {
    /// Those that may be used, the most preferred first.
    pub(super) fn hashes(&self) -> impl Iterator<Item = Hash> {
        Hash::ALL.into_iter().filter(|&hash| self.dhchap_hash.is_none_or(|only| only == hash))
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = Group> {
        Group::ALL.into_iter().filter(|&group| self.dhchap_group.is_none_or(|only| only == group))
    }
}
