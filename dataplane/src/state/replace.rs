//! The steps that replace a file, so that a cut at any of them leaves the old bytes or the new.

use std::io;

/// The calls that it takes, apart from the file system so that a test can cut the power between any two.
pub(super) trait Folder {
    type File;

    fn remove(&mut self, name: &str) -> io::Result<()>;
    /// Fails if the name is taken.
    fn create(&mut self, name: &str) -> io::Result<Self::File>;
    fn write(&mut self, file: &mut Self::File, bytes: &[u8]) -> io::Result<()>;
    fn sync_file(&mut self, file: &Self::File) -> io::Result<()>;
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
}

pub(super) fn replace(folder: &mut impl Folder, name: &str, bytes: &[u8]) -> io::Result<()> {
    let temporary = format!("{name}.new");
    // A crash may have left one. If it will not go, creating it says why.
    let _ = folder.remove(&temporary);
    let mut file = folder.create(&temporary)?;
    folder.write(&mut file, bytes)?;
    folder.sync_file(&file)?;
    folder.rename(&temporary, name)?;
    folder.sync()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const NAME: &str = "state.json";
    type Names = BTreeMap<String, usize>;

    /// Promises no more than POSIX: bytes last once their file is synced, and names once the folder is.
    #[derive(Clone)]
    struct Model {
        /// Each with whether it is synced.
        files: Vec<(Vec<u8>, bool)>,
        /// Every form of the folder since it was synced, of which a cut may leave any.
        names: Vec<Names>,
        calls_left: usize,
    }

    impl Model {
        fn call(&mut self) -> io::Result<Names> {
            self.calls_left = self.calls_left.checked_sub(1).ok_or(io::Error::other("the power is cut"))?;
            Ok(self.names.last().unwrap().clone())
        }

        fn after_a_cut(&self) -> impl Iterator<Item = Self> {
            let torn = |(bytes, is_synced): &(Vec<u8>, bool)| {
                (if *is_synced { bytes.clone() } else { b"torn".into() }, true)
            };
            self.names.iter().map(move |names| Self {
                files: self.files.iter().map(torn).collect(),
                names: vec![names.clone()],
                calls_left: 0,
            })
        }

        fn contents(&self) -> Option<Vec<u8>> {
            self.names.last().unwrap().get(NAME).map(|&file| self.files[file].0.clone())
        }
    }

    impl Folder for Model {
        type File = usize;

        fn remove(&mut self, name: &str) -> io::Result<()> {
            let mut names = self.call()?;
            names.remove(name).ok_or(io::ErrorKind::NotFound)?;
            self.names.push(names);
            Ok(())
        }

        fn create(&mut self, name: &str) -> io::Result<usize> {
            let mut names = self.call()?;
            if names.insert(name.into(), self.files.len()).is_some() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            self.names.push(names);
            self.files.push((Vec::new(), false));
            Ok(self.files.len() - 1)
        }

        fn write(&mut self, file: &mut usize, bytes: &[u8]) -> io::Result<()> {
            self.call().map(|_| self.files[*file] = (bytes.into(), false))
        }

        fn sync_file(&mut self, file: &usize) -> io::Result<()> {
            self.call().map(|_| self.files[*file].1 = true)
        }

        fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
            let mut names = self.call()?;
            let file = names.remove(from).ok_or(io::ErrorKind::NotFound)?;
            names.insert(to.into(), file);
            self.names.push(names);
            Ok(())
        }

        fn sync(&mut self) -> io::Result<()> {
            self.call().map(|names| self.names = vec![names])
        }
    }

    /// Cuts a write at each step, and then each of the next `more` writes on whatever that has left.
    fn cut_everywhere(start: &Model, more: u8) {
        let (old, new) = (start.contents(), vec![more; 3]);
        for calls_left in 0.. {
            assert!(calls_left < 20, "what a cut has left stops the next write");
            let mut model = Model { calls_left, ..start.clone() };
            let is_saved = replace(&mut model, NAME, &new).is_ok();
            // A kill loses nothing that the kernel has.
            for left in model.after_a_cut().chain([model.clone()]) {
                let found = left.contents();
                assert!(
                    found.as_ref() == Some(&new) || (!is_saved && found == old),
                    "{calls_left}: {found:?}"
                );
            }
            model.after_a_cut().filter(|_| more > 0).for_each(|left| cut_everywhere(&left, more - 1));
            if is_saved {
                return;
            }
        }
    }

    #[test]
    fn a_cut_at_any_step_leaves_the_old_or_the_new_and_after_the_last_the_new() {
        cut_everywhere(&Model { files: Vec::new(), names: vec![Names::new()], calls_left: 0 }, 2);
    }
}
