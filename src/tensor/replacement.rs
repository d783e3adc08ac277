//! A new file that takes an old one's place only once it is whole.

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use crate::os::descriptor::check_file_size;

const MODE: u32 = 0o666;

pub struct Replacement {
    file: File,
    /// Only where a file must have one, as on NFS. Without it, a process that is killed leaves nothing behind.
    draft_name: Option<TempPath>,
    path: PathBuf,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn link_to(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn give_name(file: &File, name: &Path) -> io::Result<()> {
    let [from, to] = [&link_to(file), name].map(|path| CString::new(path.as_os_str().as_bytes()));
    let (from, to, here) = (from?, to?, libc::AT_FDCWD);
    // SAFETY: both strings outlive the call.
    match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Where links lead, also if nothing is there yet.
fn destination(path: &Path) -> io::Result<PathBuf> {
    const MAX_LINKS: usize = 40;
    if path.exists() {
        return path.canonicalize();
    }
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.set_file_name(target);
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

impl Replacement {
    /// For a file of `size` bytes.
    pub fn begin(path: &Path, size: u64) -> io::Result<Self> {
        check_file_size(size)?;
        let path = destination(path)?;
        let unnamed =
            File::options().write(true).mode(MODE).custom_flags(libc::O_TMPFILE).open(folder_of(&path));
        let (file, draft_name) = match unnamed {
            Ok(file) if link_to(&file).exists() => (file, None),
            _ => {
                let named =
                    Builder::new().permissions(Permissions::from_mode(MODE)).tempfile_in(folder_of(&path));
                named.map(|named| named.into_parts()).map(|(file, name)| (file, Some(name)))?
            }
        };
        if let Ok(old) = path.metadata() {
            if !old.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            file.set_permissions(old.permissions())?;
        }
        Ok(Self { file, draft_name, path })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub fn finish(self) -> io::Result<()> {
        self.file.sync_all()?;
        let draft_name = match self.draft_name {
            Some(name) => name,
            None => Builder::new()
                .make_in(folder_of(&self.path), |name| give_name(&self.file, name))?
                .into_temp_path(),
        };
        Ok(draft_name.persist(self.path)?)
    }
}

#[cfg(test)]
#[test]
fn an_unfinished_file_has_no_name() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (path, names) = (folder.path().join("file"), || folder.path().read_dir().unwrap().count());
    std::fs::write(&path, "old").unwrap();
    let mut replacement = Replacement::begin(&path, 3).unwrap();
    replacement.append(b"new").unwrap();
    assert_eq!((names(), std::fs::read(&path).unwrap()), (1, b"old".into()));
    replacement.finish().unwrap();
    assert_eq!((names(), std::fs::read(&path).unwrap()), (1, b"new".into()));
}
