//! What this machine is called as a host.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::str::FromStr;

use uuid::Uuid;

use crate::host::{Error, Nqn};

/// Where nvme-cli keeps this machine's names.
const FOLDER: &str = "/etc/nvme";
const UUID_NQN: &str = "nqn.2014-08.org.nvmexpress:uuid:";
const MAX_FILE_BYTES: u64 = 4096;

/// Each is the one given, or else nvme-cli's, or else follows from the other, or else is random.
pub fn names(nqn: Option<Nqn>, id: Option<Uuid>) -> Result<(Nqn, Uuid), Error> {
    choose(nqn, id, Path::new(FOLDER)).map_err(Error::Setup)
}

fn choose(nqn: Option<Nqn>, id: Option<Uuid>, folder: &Path) -> Result<(Nqn, Uuid), String> {
    let nqn = given_or_read(nqn, &folder.join("hostnqn"))?;
    let in_nqn = || nqn.as_ref()?.as_str().strip_prefix(UUID_NQN)?.parse().ok();
    let id = given_or_read(id, &folder.join("hostid"))?.or_else(in_nqn).unwrap_or_else(Uuid::new_v4);
    Ok((nqn.unwrap_or_else(|| Nqn::of_host_id(id.into_bytes())), id))
}

/// A file that is missing or empty says nothing.
fn given_or_read<T: FromStr<Err: Display>>(given: Option<T>, path: &Path) -> Result<Option<T>, String> {
    if given.is_some() {
        return Ok(given);
    }
    let text = match File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES))) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| format!("cannot read {}: {error}", path.display()))?,
    };
    let text = Some(text.trim()).filter(|text| !text.is_empty());
    text.map(str::parse::<T>).transpose().map_err(|error| format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn flags_come_before_files_and_files_before_chance() {
        let folder = tempfile::tempdir().unwrap();
        let chosen = |nqn, id| choose(nqn, id, folder.path());
        let write =
            |name: &str, text: &str| fs::write(folder.path().join(name), format!("{text}\n")).unwrap();
        let (nqn, id) = chosen(None, None).unwrap();
        assert_eq!(nqn.as_str(), format!("{UUID_NQN}{id}"));
        assert_ne!(chosen(None, None).unwrap().1, id);

        write("hostnqn", nqn.as_str());
        assert_eq!(chosen(None, None).unwrap(), (nqn.clone(), id));
        write("hostid", &Uuid::max().to_string());
        assert_eq!(chosen(None, None).unwrap(), (nqn, Uuid::max()));
        let flag: Nqn = "nqn.2026-12.org.example:flag".parse().unwrap();
        assert_eq!(chosen(Some(flag.clone()), Some(id)).unwrap(), (flag, id));

        write("hostnqn", "no name");
        assert!(chosen(None, None).unwrap_err().contains("hostnqn: an NQN cannot contain"));
    }
}
