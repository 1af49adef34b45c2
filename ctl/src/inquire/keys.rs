//! The flags that give a host its keys.

use std::path::PathBuf;

use clap::Args;
use serde::{Deserialize, Serialize};
use shunt_dataplane::host::arguments::KeyFiles;
use shunt_dataplane::host::{Error, Options, TlsIdentity};

#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyFlags {
    /// Prove this host by DH-HMAC-CHAP, with the key in this file
    #[arg(long, value_name = "FILE")]
    pub dhchap_key_file: Option<PathBuf>,
    /// Have the controller prove itself too
    #[arg(long, value_name = "FILE", requires = "dhchap_key_file")]
    pub dhchap_ctrl_key_file: Option<PathBuf>,
    /// Speak TLS, with the key in this file
    #[arg(long, value_name = "FILE")]
    pub tls_key_file: Option<PathBuf>,
    /// The version of the PSK identity. SPDK's target knows only 0 [default: 1]
    #[arg(long, value_name = "VERSION", requires = "tls_key_file")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=1))]
    pub tls_identity: Option<u8>,
    /// Derive the PSK as libnvme did before mid-2025
    #[arg(long, requires = "tls_key_file")]
    pub tls_key_compat: bool,
}

impl KeyFlags {
    /// Reads the keys into `options`, and returns the warnings about their files.
    pub fn apply(&self, options: &mut Options) -> Result<Vec<String>, Error> {
        let Self { dhchap_key_file: dhchap, dhchap_ctrl_key_file: dhchap_ctrl, tls_key_file: tls, .. } =
            self.clone();
        let files = KeyFiles { dhchap, dhchap_ctrl, tls };
        files.read_into(options)?;
        options.tls_key_compat = self.tls_key_compat;
        options.tls_identity = if self.tls_identity == Some(0) { TlsIdentity::V0 } else { TlsIdentity::V1 };
        Ok(files.warnings())
    }
}
