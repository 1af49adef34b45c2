//! The commands that change what is served. The file is the one truth, so each changes it and the target alike.

mod arguments;
mod difference;
mod edits;
mod file;
mod keys;
mod limit;
mod offline;
mod outline;
mod served;
mod slide;
mod tables;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use shunt_dataplane::config::Nqn;
use toml_edit::DocumentMut;

use self::arguments::{AnaChange, HostChange, Manner, NamespaceChange, PortChange, Subject, SubsystemChange};
pub use self::arguments::{Change, Replacement, Size, size};
use self::edits::Editor;
pub use self::file::Locked;
pub use self::keys::KeyChange;
use self::served::Applied;
pub use self::served::Served;
use crate::config::{self, Settings};
use crate::control::{self, NoAnswer, NotRunning, Proposal, Request};
use crate::output;
use crate::signals::Signals;

/// How long a command waits for those before it.
pub const LOCK_PATIENCE: Duration = Duration::from_secs(120);

/// A file's text after a command.
struct Draft<'a> {
    text: String,
    summary: String,
    /// A namespace that has been added or has grown.
    touched: Option<(&'a Nqn, u32)>,
}

pub fn run(change: &Change) -> Result<()> {
    let manner = change.manner();
    let file = manner.common.file.required()?;
    let locked = Locked::take(file, LOCK_PATIENCE)?;
    let old_text = config::read_text(file)?;
    // A key whose file has been deleted must not keep its host from being revoked.
    let old = Settings::outline(file, &old_text)?;
    let Draft { text, summary, touched } = change.draft(file, &old_text, &old)?;
    // Nor any other host. The target, which gets only the text, has the keys that these files had.
    let keep_keys = change.is_revocation(&old);
    let parse = if keep_keys { Settings::outline } else { Settings::parse };
    let mut new = parse(file, &text).context("nothing was changed")?;

    let proposal = |text| Proposal { file: locked.path.clone(), text, keep_keys };
    let plan =
        |text: &str| control::call::<Applied>(&old.control_socket, Request::Plan(proposal(text.into())));
    // A removal writes NSIDs into the file, which would make a slip of the hand look meant.
    if matches!(change, Change::Namespace(NamespaceChange::Remove { .. }))
        && let Err(error) = plan(&old_text)
        && error.to_string().contains(slide::CAUSE)
    {
        return Err(error.context("nothing was changed"));
    }
    if manner.dry_run {
        let planned = match plan(&text) {
            Err(error) if error.is::<NotRunning>() => None,
            planned => Some(planned.context("it would be refused")?),
        };
        return report(manner, file, &summary, (&old, &new), planned);
    }

    // From here on, an interruption would leave the file behind the target.
    let _held_back = Signals::catch()?;
    let staged = (text != old_text).then(|| locked.stage(&text)).transpose()?;
    let send = |text| control::call::<Applied>(&old.control_socket, Request::Apply(proposal(text)));
    let (applied, growth) = match send(text) {
        Ok(applied) => (Some(applied), None),
        Err(error) if error.is::<NotRunning>() => {
            let prepared = touched.map(|(nqn, nsid)| offline::prepare(&old.target, &new.target, nqn, nsid));
            let prepared = prepared.transpose().context("nothing was changed")?.unwrap_or_default();
            new.warnings.extend(prepared.warnings);
            (None, prepared.growth)
        }
        Err(error) if error.is::<NoAnswer>() => {
            return Err(error.context("the file is unchanged, but the target may not be: repeat the command"));
        }
        Err(error) => return Err(error.context("nothing was changed")),
    };
    if let Some(mut staged) = staged {
        if let Err(error) = staged.replace() {
            let target = match applied.map(|_| send(old_text)) {
                None => String::new(),
                Some(Ok(_)) => "; the target has gone back to what it says".into(),
                Some(Err(error)) => {
                    format!("; the target has changed, so edit the file to match ({error:#})")
                }
            };
            return Err(anyhow!("{} cannot be replaced: {error}{target}", file.display()));
        }
        growth.into_iter().for_each(offline::Growth::keep);
        staged
            .sync()
            .with_context(|| format!("{} is changed, but a power cut may undo that", file.display()))?;
    }

    report(manner, file, &summary, (&old, &new), applied)
}

/// Without a target to say what it changed, the changes are those to the file.
fn report(
    manner: &Manner,
    file: &Path,
    summary: &str,
    (old, new): (&Settings, &Settings),
    applied: Option<Applied>,
) -> Result<()> {
    let (is_running, file, socket) = (applied.is_some(), file.display(), old.control_socket.display());
    let offline = || Applied {
        changes: difference::between(&old.target, &new.target),
        warnings: new
            .keyring
            .faults
            .iter()
            .map(|fault| format!("{fault}; shunt cannot start until this is mended"))
            .collect(),
    };
    let Applied { changes, warnings } = applied.unwrap_or_else(offline);
    let warnings: Vec<_> = new.warnings.iter().chain(&warnings).collect();
    if manner.common.json {
        let report = json!({"changes": changes, "warnings": warnings, "running": is_running, "dry_run": manner.dry_run});
        return output::print([report.to_string()]);
    }
    output::warn(warnings);
    if manner.is_quiet {
        return Ok(());
    }
    let effect = match (manner.dry_run, is_running) {
        (true, true) if changes.is_empty() => "nothing would change".into(),
        (true, true) => "this was a dry run: nothing has changed".into(),
        (true, false) => format!("this was a dry run, and no shunt is running at {socket} to compare with"),
        (false, true) => format!("the running shunt matches {file}"),
        (false, false) => format!("no shunt is running at {socket}: {file} takes effect at the next start"),
    };
    let heading = (!manner.dry_run).then(|| summary.to_owned());
    let indent = if manner.dry_run { "would " } else { "  " };
    output::print(
        heading.into_iter().chain(changes.iter().map(|line| format!("{indent}{line}"))).chain([effect]),
    )
}

impl Change {
    fn manner(&self) -> &Manner {
        match self {
            Self::Limit(change) => &change.subject().manner,
            Self::Key(change) => &change.admission().subject.manner,
            Self::Apply(manner)
            | Self::Port(PortChange::Add { manner, .. } | PortChange::Remove { manner, .. }) => manner,
            Self::Namespace(
                NamespaceChange::Add { subject, .. }
                | NamespaceChange::Remove { subject, .. }
                | NamespaceChange::Resize { subject, .. },
            )
            | Self::Subsystem(SubsystemChange::Add { subject, .. } | SubsystemChange::Remove(subject))
            | Self::Replace(Replacement { subject, .. })
            | Self::Ana(AnaChange::Set { subject, .. }) => &subject.manner,
            Self::Host(HostChange::Allow(admission) | HostChange::Revoke(admission)) => {
                &admission.subject.manner
            }
            Self::Port(PortChange::Offer(route) | PortChange::Withdraw(route)) => &route.subject.manner,
        }
    }

    /// No other change may pass over a bad key file, since it may have been meant to replace a key that has leaked.
    fn is_revocation(&self, old: &Settings) -> bool {
        match self {
            Self::Host(HostChange::Revoke(_)) | Self::Subsystem(SubsystemChange::Remove(_)) => true,
            Self::Key(change) => change.is_revocation(&old.keyring),
            _ => false,
        }
    }

    fn draft<'a>(&'a self, file: &Path, text: &str, settings: &Settings) -> Result<Draft<'a>> {
        let config = &settings.target;
        // Printing can tidy a file, which is no reason to rewrite it.
        let original: DocumentMut = text.parse().expect("the file has been validated");
        let finish = |document: &DocumentMut, summary, touched| {
            let after = Some(document.to_string()).filter(|after| *after != original.to_string());
            Draft { text: after.unwrap_or_else(|| text.into()), summary, touched }
        };
        let whole = |edit: &dyn Fn(&mut DocumentMut) -> Result<String>| -> Result<Draft<'a>> {
            let mut document = original.clone();
            let summary = edit(&mut document)?;
            Ok(finish(&document, summary, None))
        };
        let within =
            |subject: &'a Subject, edit: &dyn Fn(&mut Editor) -> Result<String>| -> Result<Draft<'a>> {
                let mut editor = Editor::new(file, text, config, &subject.subsystem)?;
                let summary = edit(&mut editor)?;
                Ok(finish(&editor.document, summary, editor.touched.map(|nsid| (&subject.subsystem, nsid))))
            };
        match self {
            Self::Apply(_) => whole(&|_| Ok(format!("{} is valid", file.display()))),
            Self::Subsystem(SubsystemChange::Add { subject, entry }) => {
                whole(&|document| outline::add_subsystem(document, config, &subject.subsystem, entry))
            }
            Self::Subsystem(SubsystemChange::Remove(subject)) => {
                whole(&|document| outline::remove_subsystem(document, config, &subject.subsystem))
            }
            Self::Port(PortChange::Add { entry, .. }) => {
                whole(&|document| outline::add_port(document, file, config, entry))
            }
            Self::Port(PortChange::Remove { name, .. }) => {
                whole(&|document| outline::remove_port(document, config, name))
            }
            Self::Port(PortChange::Offer(route)) => {
                within(&route.subject, &|editor| editor.route(&route.port, true))
            }
            Self::Port(PortChange::Withdraw(route)) => {
                within(&route.subject, &|editor| editor.route(&route.port, false))
            }
            Self::Namespace(NamespaceChange::Add { subject, entry }) => {
                within(subject, &|editor| editor.add_namespace(entry))
            }
            Self::Namespace(NamespaceChange::Remove { subject, nsid }) => {
                within(subject, &|editor| Ok(editor.remove_namespace(*nsid)))
            }
            Self::Namespace(NamespaceChange::Resize { subject, nsid, size }) => {
                within(subject, &|editor| editor.resize_namespace(*nsid, size))
            }
            Self::Replace(Replacement { subject, nsid, drive }) => {
                within(subject, &|editor| editor.replace_drive(*nsid, drive))
            }
            Self::Key(change) => within(&change.admission().subject, &|editor| editor.change_keys(change)),
            Self::Limit(change) => within(change.subject(), &|editor| editor.set_limit(change)),
            Self::Host(HostChange::Allow(admission)) => {
                within(&admission.subject, &|editor| Ok(editor.allow_host(&admission.host)))
            }
            Self::Host(HostChange::Revoke(admission)) => {
                within(&admission.subject, &|editor| editor.revoke_host(&admission.host))
            }
            Self::Ana(AnaChange::Set { subject, port, group, state }) => {
                within(subject, &|editor| editor.set_ana(port, *group, *state))
            }
        }
    }
}
