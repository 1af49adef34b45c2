//! Standard output, standard error and the log. Everything is escaped here, and a closed pipe is no panic.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use tracing::Level;

use crate::text::printable;

const LEVEL_VARIABLE: &str = "SHUNT_LOG";
const MAX_HELD_LINES: usize = 1000;

/// What was meant for standard error while that is held, as it is under a full-screen view.
static HELD: Mutex<Option<Held>> = Mutex::new(None);

#[derive(Default)]
struct Held {
    lines: Vec<String>,
    dropped: u64,
}

/// Writes lines to standard output.
pub fn print(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    let text: String = lines.into_iter().map(|line| printable(line.as_ref()) + "\n").collect();
    print_unescaped(text.as_bytes())
}

/// Only for text that is all our own.
pub fn print_unescaped(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes one line to standard error.
pub fn remark(line: &str) {
    let line = printable(line) + "\n";
    match &mut *held() {
        Some(held) if held.lines.len() < MAX_HELD_LINES => return held.lines.push(line),
        Some(held) => return held.dropped += 1,
        None => {}
    }
    let _ = io::stderr().write_all(line.as_bytes());
}

pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| remark(&format!("warning: {warning}")));
}

/// Keeps remarks and the log back until [`release`].
pub fn hold() {
    *held() = Some(Held::default());
}

pub fn release() {
    let Some(Held { lines, dropped }) = held().take() else { return };
    let _ = io::stderr().write_all(lines.concat().as_bytes());
    if dropped > 0 {
        remark(&format!("{dropped} more lines of the log were dropped"));
    }
}

/// Shows what `work` logs only if it succeeds, so that a failure is one line. A chosen level shows all.
pub fn log_if_ok<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    if chosen_level().is_none() {
        hold();
    }
    let result = work().inspect_err(|_| *held() = None);
    release();
    result
}

fn chosen_level() -> Option<OsString> {
    env::var_os(LEVEL_VARIABLE).filter(|name| !name.is_empty())
}

fn held() -> MutexGuard<'static, Option<Held>> {
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start_log(default: Level) -> Result<()> {
    let level = match chosen_level() {
        None => Some(default),
        Some(name) => name.to_string_lossy().parse().ok(),
    };
    let level =
        level.with_context(|| format!("{LEVEL_VARIABLE} must be error, warn, info, debug or trace"))?;
    crate::log::start(level);
    Ok(())
}
