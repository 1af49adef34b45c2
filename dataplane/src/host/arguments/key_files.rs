//! A host's keys, from files. A key on a command line would show in `ps`, and in fio's output.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use shunt_fabric::keys::{DhchapKey, TlsKey};

use crate::host::{Error, Options};
use crate::key_file;

/// Each file holds one key, as nvme-cli or `shunt key` prints it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyFiles {
    pub dhchap: Option<PathBuf>,
    pub dhchap_ctrl: Option<PathBuf>,
    pub tls: Option<PathBuf>,
}

impl KeyFiles {
    pub fn read_into(&self, options: &mut Options) -> Result<(), Error> {
        if self.dhchap_ctrl.is_some() && self.dhchap.is_none() {
            return Err(Error::Setup("the controller's DH-HMAC-CHAP key needs the host's too".into()));
        }
        options.dhchap_key = self.dhchap.as_deref().map(read).transpose()?;
        options.dhchap_ctrl_key = self.dhchap_ctrl.as_deref().map(read).transpose()?;
        options.tls_key = self.tls.as_deref().map(read).transpose()?;
        Ok(())
    }

    /// One for each file that others can get at.
    pub fn warnings(&self) -> Vec<String> {
        let files = [&self.dhchap, &self.dhchap_ctrl, &self.tls].into_iter().flatten();
        files.filter_map(|path| key_file::exposure(path)).collect()
    }
}

fn read<K: FromStr<Err = Error>>(path: &Path) -> Result<K, Error> {
    if [DhchapKey::PREFIX, TlsKey::PREFIX].iter().any(|prefix| path.to_string_lossy().contains(prefix)) {
        return Err(Error::Setup("a key was given in place of a file's name: put it in a file".into()));
    }
    let text = key_file::read(path).map_err(|fault| Error::Setup(format!("the key file {fault}")))?;
    text.parse().map_err(|error| Error::Setup(format!("the key file {}: {error}", path.display())))
}
