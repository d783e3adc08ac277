//! What this process has mapped, as the kernel lists it.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::error::{Error, Result, error};

pub struct Mapping<'a> {
    pub addresses: Range<usize>,
    /// Such as `rw-p`.
    pub rights: &'a [u8],
    path: &'a [u8],
}

pub struct Mappings(Vec<u8>);

impl Mappings {
    pub fn read() -> Result<Self> {
        std::fs::read("/proc/self/maps").map(Self).map_err(|cause| Error::os("read /proc/self/maps", cause))
    }

    /// By rising address.
    pub fn iter(&self) -> impl Iterator<Item = Mapping<'_>> {
        self.0.split(|&byte| byte == b'\n').filter_map(|line| {
            let mut fields = line.splitn(6, |&byte| byte == b' ');
            let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
            let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).ok());
            let (rights, path) = (fields.next()?, fields.nth(3).unwrap_or_default().trim_ascii_start());
            Some(Mapping { addresses: start?..end?, rights, path })
        })
    }
}

/// Where the file that is mapped at `address` is, or was before it was replaced.
pub fn file_at(address: usize) -> Result<PathBuf> {
    let all = Mappings::read()?;
    let path = all.iter().find(|mapping| mapping.addresses.contains(&address)).map(|mapping| mapping.path);
    let path = path.filter(|path| path.starts_with(b"/"));
    let path = path.ok_or_else(|| error!(Unavailable, "no file is mapped at {address:#x}"))?;
    Ok(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into())
}

pub fn dynamic_loader() -> Result<PathBuf> {
    // SAFETY: it only reads a number.
    match unsafe { libc::getauxval(libc::AT_BASE) } {
        // The loader is the program that the kernel has started.
        0 => Ok("/proc/self/exe".into()),
        base => file_at(base as usize),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;
    use crate::os::pages;

    #[test]
    fn a_mapped_file_keeps_its_path_when_it_is_deleted() {
        let file = tempfile::Builder::new().prefix("two  spaces - ü").tempfile().unwrap();
        let path = file.path().canonicalize().unwrap();
        let address = pages::map(100, libc::MAP_PRIVATE, file.as_raw_fd(), 0).unwrap();
        assert_eq!(file_at(address + 50).unwrap(), path);
        drop(file);
        assert_eq!(file_at(address).unwrap(), path);
        assert!(file_at(pages::map_private(100).unwrap()).is_err());
    }
}
