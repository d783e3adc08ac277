//! NVIDIA's libraries, found at run time.
//!
//! cudarc's search takes a name without a version first. That can be a toolkit's library of another CUDA than the
//! driver's, or a second copy beside the one that the program has loaded.

use std::path::PathBuf;

use crate::settings;

/// Declares `Library`, with a field for each of these functions.
macro_rules! entry_points {
    ($($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)+) => {
        pub struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)+
            _loaded: libloading::Library,
        }

        impl Library {
            /// # Safety
            /// `loaded` has these functions with these types.
            unsafe fn bind(loaded: libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types are those of the library's header, and the library is kept with the pointers.
                unsafe { Ok(Self { $($field: *loaded.get($symbol)?,)+ _loaded: loaded }) }
            }
        }
    };
}
pub(crate) use entry_points;

/// The major versions of CUDA that the driver can run, newest first.
pub fn usable_versions() -> &'static [u32] {
    if super::driver_version().is_ok_and(|version| version < 13_000) { &[12] } else { &[13, 12] }
}

/// The first of these versions that is on the loader's path, or else where the toolkit's installer puts it.
pub fn open_library(name: &str, versions: &[u32]) -> Option<libloading::Library> {
    let toolkit = PathBuf::from(settings::text("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let folders = [PathBuf::new(), toolkit.join("lib64"), toolkit.join("lib")];
    let mut files = folders
        .iter()
        .flat_map(|folder| versions.iter().map(move |major| folder.join(format!("lib{name}.so.{major}"))));
    // SAFETY: loading runs only the library's own initialisers.
    files.find_map(|file| unsafe { libloading::Library::new(file) }.ok())
}
