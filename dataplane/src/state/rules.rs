//! When a configured namespace is still the disk that hosts know under its NSID.

use uuid::Uuid;

use super::format::{Namespace, Remembered};
use super::{Entry, NamespaceIdentity};

/// The identity that `entry` keeps, `None` if it gets a new one, or why it is refused.
pub(super) fn judge(
    remembered: &Remembered,
    nqn: &str,
    entry: &Entry<'_>,
    warnings: &mut Vec<String>,
) -> Result<Option<NamespaceIdentity>, String> {
    let known = remembered.subsystems.get(nqn);
    let known = known.and_then(|subsystem| subsystem.namespaces.get(&entry.nsid));
    let verdict = match (known, entry.uuid) {
        (_, Some(uuid)) if uuid.is_nil() => Err("cannot have a uuid of zeros".to_owned()),
        (None, _) => Ok(None),
        (Some(known), Some(uuid)) if uuid != known.uuid => {
            check_replacement(remembered, known, entry, uuid).map(|()| None)
        }
        (Some(known), _) => check_same_disk(known, entry).map(|()| {
            let (nsid, was, now) = (entry.nsid, &known.data, entry.identity);
            if was != now && lasts(now) {
                warnings.push(format!(
                    "NSID {nsid} of {nqn} was {was:?}, and by its `uuid` {now:?} counts as the same data, moved"
                ));
            }
            Some(known.identity())
        }),
    };
    verdict.map_err(|fault| format!("NSID {} of {nqn} {fault}", entry.nsid))
}

/// Only a new UUID asks for a replacement. A known one belongs to an entry that has slid to this NSID.
fn check_replacement(
    remembered: &Remembered,
    known: &Namespace,
    entry: &Entry<'_>,
    uuid: Uuid,
) -> Result<(), String> {
    for (nqn, subsystem) in &remembered.subsystems {
        if let Some((nsid, _)) = subsystem.namespaces.iter().find(|(_, other)| other.uuid == uuid) {
            return Err(format!(
                "was {:?} and would now be {:?}, whose uuid hosts know as NSID {nsid} of {nqn}: \
                 give the entry its own `nsid`, or a new `uuid` to replace the disk",
                known.data, entry.identity
            ));
        }
    }
    Ok(())
}

fn check_same_disk(known: &Namespace, entry: &Entry<'_>) -> Result<(), String> {
    let (was, now) = (known.data.as_str(), entry.identity);
    if !lasts(was) && !lasts(now) {
        return Ok(());
    }
    // A pool takes its name along, so another name is other data.
    let are_pools = [was, now].iter().all(|name| name.starts_with(crate::backend::pmem::IDENTITY));
    // So does a volume, but one can be made with the uuid of a disk whose data is then copied to it.
    let are_volumes = [was, now].iter().all(|name| name.starts_with(crate::backend::volumes::IDENTITY));
    let can_have_moved = lasts(was) && lasts(now) && !are_pools && !are_volumes;
    if was != now && !(can_have_moved && entry.uuid.is_some()) {
        let moved = match can_have_moved {
            true => format!(", or `uuid = \"{}\"` if it is the same data, moved", known.uuid),
            false => String::new(),
        };
        return Err(format!(
            "was {was:?} and would now be {now:?}: give the entry its own `nsid`, \
             or a new `uuid` to replace the disk{moved}"
        ));
    }
    if known.block_size != entry.block_size {
        return Err(format!(
            "({now:?}) had blocks of {0} bytes and would now have {1}: \
             keep `block_size = {0}`, or give the entry a new `uuid` to make it another disk",
            known.block_size, entry.block_size
        ));
    }
    Ok(())
}

fn lasts(identity: &str) -> bool {
    !matches!(identity, "ram" | "null")
}
