//! safetensors files.

use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{GPURDMA_MAX_RANK, gpurdma_scope, gpurdma_tensor, op, statement, with_tensors};
use crate::device::{Span, heap};
use crate::error::Result;
use crate::ffi::args::{self, Growable};
use crate::ffi::dtype::{self, gpurdma_dtype};
use crate::ffi::guard::{create, guard};
use crate::ffi::handle::{self, handle_kind};
use crate::ffi::status::gpurdma_status;
use crate::tensor::Archive;

/// An open safetensors file, or the shards of a checkpoint.
pub struct gpurdma_archive;
handle_kind!(gpurdma_archive => Archive);

/// A tensor in a file.
#[repr(C)]
pub struct gpurdma_archive_entry {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: [i64; GPURDMA_MAX_RANK],
    /// Its size in the file.
    pub bytes: usize,
    /// Its element type, or 0 if gpurdma does not support that type. gpurdma_archive_read() can still read
    /// its bytes.
    pub dtype: gpurdma_dtype,
    /// Reserved. Leave it zero.
    pub reserved: u32,
    /// Its element type as the format names it, such as "BF16" or "F8_E4M3".
    pub stored_type: [c_char; 32],
}
// SAFETY: plain integers.
unsafe impl Growable for gpurdma_archive_entry {}

/// Options. Leave a field zero to get its default.
#[repr(C)]
pub struct gpurdma_archive_save_options {
    /// Set this to the struct's sizeof.
    pub struct_size: usize,
    /// The keys of the file's metadata, in UTF-8.
    pub metadata_keys: *const *const c_char,
    /// The value for each key.
    pub metadata_values: *const *const c_char,
    /// The number of keys.
    pub metadata_count: usize,
}
// SAFETY: plain integers and pointers.
unsafe impl Growable for gpurdma_archive_save_options {}

/// # Safety
/// As for [`args::optional_text`].
pub(crate) unsafe fn parse_path<'a>(path: *const c_char) -> Result<&'a Path> {
    // SAFETY: a pointer that is not null is the caller's C string.
    Ok(Path::new(OsStr::from_bytes(args::required(unsafe { args::optional_text(path) }, "path")?.to_bytes())))
}

/// # Safety
/// `texts` has `count` C strings.
unsafe fn parse_texts<'a>(texts: *const *const c_char, count: usize, name: &str) -> Result<Vec<&'a str>> {
    // SAFETY: the caller's array has `count` entries.
    let texts = unsafe { args::array(texts, count, name) }?;
    heap::check_room(count, 128)?;
    // SAFETY: each is a C string.
    texts.iter().map(|&text| unsafe { args::text(text, name) }).collect()
}

/// # Safety
/// `options` is null or valid, with as many C strings as it says.
pub(crate) unsafe fn parse_metadata<'a>(
    options: *const gpurdma_archive_save_options,
) -> Result<Vec<(&'a str, &'a str)>> {
    // SAFETY: the caller promises the struct and its strings.
    unsafe {
        let options = args::options(options)?;
        let keys = parse_texts(options.metadata_keys, options.metadata_count, "metadata_keys")?;
        Ok(keys
            .into_iter()
            .zip(parse_texts(options.metadata_values, options.metadata_count, "metadata_values")?)
            .collect())
    }
}

/// Opens a safetensors file and checks its header. The caller destroys the archive. Blocks while it reads the
/// header.
///
/// `path` may also be the index of a sharded checkpoint, such as model.safetensors.index.json, whose name
/// ends in ".json". The archive then has the tensors that the index names, and keeps each shard open.
///
/// Errors: IO; FORMAT if it is truncated, malformed or another kind of file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_open(
    path: *const c_char,
    archive: Option<&mut *mut gpurdma_archive>,
) -> gpurdma_status {
    create(archive, || {
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        Archive::open(unsafe { parse_path(path) }?)
    })
}

/// Closes the file. Tensors that were loaded from it stay valid. Never blocks.
///
/// Errors: INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_archive_destroy(archive: *mut gpurdma_archive) -> gpurdma_status {
    guard(|| handle::destroy(archive))
}

/// Gets the number of tensors in the file. Never blocks.
///
/// Errors: INVALID_HANDLE, INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn gpurdma_archive_count(
    archive: *mut gpurdma_archive,
    count: Option<&mut usize>,
) -> gpurdma_status {
    guard(|| {
        *args::required(count, "count")? = handle::get(archive)?.names().len();
        Ok(())
    })
}

/// Gets the name of tensor number `index`, in sorted order.
///
/// As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
/// Never blocks. Errors: INVALID_ARGUMENT, INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_name(
    archive: *mut gpurdma_archive,
    index: usize,
    capacity: usize,
    text: *mut c_char,
    length: Option<&mut usize>,
) -> gpurdma_status {
    guard(|| {
        let archive = handle::get(archive)?;
        let name = archive.name(index)?;
        // SAFETY: the header asks for arrays of the lengths given.
        unsafe { args::write_text(name, capacity, text, length) }
    })
}

/// Gets the value of `key` in the file's metadata. For a sharded checkpoint, the index's metadata takes
/// priority over the shards'.
///
/// As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
/// Never blocks. Errors: INVALID_ARGUMENT if there is no such key; INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_metadata(
    archive: *mut gpurdma_archive,
    key: *const c_char,
    capacity: usize,
    text: *mut c_char,
    length: Option<&mut usize>,
) -> gpurdma_status {
    guard(|| {
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        unsafe {
            args::write_text(handle::get(archive)?.metadata(args::text(key, "key")?)?, capacity, text, length)
        }
    })
}

/// Describes the tensor `name`. Never blocks.
///
/// Errors: INVALID_ARGUMENT if there is no such tensor; LIMIT; INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_find(
    archive: *mut gpurdma_archive,
    name: *const c_char,
    entry: *mut gpurdma_archive_entry,
) -> gpurdma_status {
    guard(|| {
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        let found = handle::get(archive)?.entry(unsafe { args::text(name, "name") }?)?;
        let answer = gpurdma_archive_entry {
            struct_size: 0,
            rank: found.shape.len(),
            shape: found.shape.to_array(),
            bytes: found.bytes,
            dtype: found.dtype.map_or(0, dtype::code),
            reserved: 0,
            stored_type: args::text_field(&found.stored_type.to_string()),
        };
        // SAFETY: the header asks for a valid struct.
        unsafe { args::answer(entry, || Ok(answer)) }
    })
}

/// Reads `bytes` of the tensor `name`, from `offset` within it, into host memory. Blocks while it reads.
///
/// This also works for element types that gpurdma does not support. Errors: SHAPE if the range extends past
/// the tensor's end; IO; INVALID_ARGUMENT if there is no such tensor; INVALID_HANDLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_read(
    archive: *mut gpurdma_archive,
    name: *const c_char,
    offset: usize,
    bytes: usize,
    data: *mut c_void,
) -> gpurdma_status {
    guard(|| {
        Span::begin_writing_at(data as usize, bytes)?;
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        unsafe {
            handle::get(archive)?.read(
                args::text(name, "name")?,
                offset,
                args::array_mut(data.cast(), bytes, "data")?,
            )
        }
    })
}

/// Loads the tensor `name` from the file, and gives the result that name. Blocks while it reads.
///
/// Errors: UNSUPPORTED for a type that gpurdma does not support; LIMIT; those of gpurdma_archive_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_op_load(
    scope: *mut gpurdma_scope,
    archive: *mut gpurdma_archive,
    name: *const c_char,
) -> *mut gpurdma_tensor {
    op(scope, |context| {
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        handle::get(archive)?.load(context, unsafe { args::text(name, "name") }?)
    })
}

/// Writes the tensors, from any devices, to a safetensors file under `names`. `options` may be null.
///
/// Blocks until the file is on disk. If it fails, any existing file at `path` is left intact.
///
/// Errors: IO; INVALID_ARGUMENT for a name given twice; those of gpurdma_tensor_read().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurdma_archive_save(
    scope: *mut gpurdma_scope,
    path: *const c_char,
    names: *const *const c_char,
    tensors: *const *mut gpurdma_tensor,
    count: usize,
    options: *const gpurdma_archive_save_options,
) -> gpurdma_status {
    statement(scope, |_| {
        // SAFETY: the header asks for C strings, and for arrays of the lengths given.
        unsafe {
            let (path, names, metadata) =
                (parse_path(path)?, parse_texts(names, count, "names")?, parse_metadata(options)?);
            with_tensors(tensors, count, |tensors| {
                Archive::save(
                    path,
                    &names.into_iter().zip(tensors.iter().copied()).collect::<Vec<_>>(),
                    &metadata,
                )
            })
        }
    })
}
