//! Checks that turn C arguments into Rust values, and back.

use std::ffi::{CStr, CString, c_char};
use std::time::Duration;

use super::status::GPURDMA_TIMEOUT_DEFAULT;
use crate::device::heap;
use crate::error::{Error, Result, bail, ensure, error};
use crate::sync::wait::Deadline;

/// No struct of ours will grow this large, so a larger `struct_size` is uninitialised.
const LARGEST_STRUCT: usize = 4096;

#[inline]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

#[cold]
fn null(name: &str) -> Error {
    error!(InvalidArgument, "{name} is null")
}

/// Nulls an output handle, which comes before anything that can fail.
pub(crate) fn cleared<K>(mut out: Option<&mut *mut K>) -> Option<&mut *mut K> {
    if let Some(out) = &mut out {
        **out = std::ptr::null_mut();
    }
    out
}

/// Refuses flags other than `known`.
#[inline]
pub(crate) fn flags(given: u32, known: u32, name: &str) -> Result<u32> {
    ensure!(given & !known == 0, InvalidArgument, "{name} has the unknown flags {:#x}", given & !known);
    Ok(given)
}

pub(crate) fn port(port: u32) -> Result<u16> {
    port.try_into().map_err(|_| error!(InvalidArgument, "{port} is not a port number"))
}

/// A call's `timeout_ms`.
pub(crate) fn deadline(timeout_ms: i64, default: Duration) -> Result<Deadline> {
    Ok(Deadline::after(timeout(timeout_ms)?.unwrap_or(default)))
}

/// `None` for the default.
pub(crate) fn timeout(timeout_ms: i64) -> Result<Option<Duration>> {
    match u64::try_from(timeout_ms) {
        Ok(milliseconds) => Ok(Some(Duration::from_millis(milliseconds))),
        Err(_) if timeout_ms == GPURDMA_TIMEOUT_DEFAULT => Ok(None),
        Err(_) => bail!(
            InvalidArgument,
            "the time-out {timeout_ms} is negative; give milliseconds or GPURDMA_TIMEOUT_DEFAULT"
        ),
    }
}

#[inline]
fn check_array<T>(pointer: *const T, count: usize, name: &str) -> Result<()> {
    let is_sound = !pointer.is_null() && pointer.is_aligned() && count <= (1 << 52) / size_of::<T>();
    if is_sound { Ok(()) } else { Err(bad_array(pointer, count, name)) }
}

#[cold]
fn bad_array<T>(pointer: *const T, count: usize, name: &str) -> Error {
    if pointer.is_null() {
        error!(InvalidArgument, "{name} is null, with a count of {count}")
    } else if !pointer.is_aligned() {
        error!(InvalidArgument, "{name} is misaligned")
    } else {
        error!(Limit, "{name} has a count of {count}, more than memory holds")
    }
}

/// An input array, which may be null when empty.
///
/// # Safety
/// A pointer that is not null points at `count` elements for the length of the call.
#[inline]
pub(crate) unsafe fn array<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_array(pointer, count, name)?;
    // SAFETY: the caller's pointer has that many elements for the length of the call.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// An output array, which may be null when empty.
///
/// # Safety
/// As for [`array`].
#[inline]
pub(crate) unsafe fn array_mut<'a, T>(pointer: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    check_array(pointer, count, name)?;
    // SAFETY: the caller's pointer has that many elements for the length of the call.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer, count) })
}

/// # Safety
/// A pointer that is not null is a C string for the length of the call.
pub(crate) unsafe fn optional_text<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: a pointer that is not null is the caller's C string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: a pointer that is not null is the caller's C string.
    let text = with_room(required(unsafe { optional_text(pointer) }, name)?)?;
    text.to_str().map_err(|_| error!(InvalidArgument, "{name} {text:?} is not UTF-8"))
}

/// For a text that may be kept, or quoted in an error.
pub(crate) fn with_room(text: &CStr) -> Result<&CStr> {
    heap::check_room(text.count_bytes(), 16).map(|()| text)
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Text for a fixed field of a struct, cut at a character to fit.
pub(crate) fn text_field<const N: usize>(text: &str) -> [c_char; N] {
    let mut field = [0; N];
    fill_text(&mut field, text);
    field
}

fn fill_text(buffer: &mut [c_char], text: &str) {
    let Some(room) = buffer.len().checked_sub(1) else { return };
    let kept = (0..=room.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    buffer.iter_mut().zip(text.bytes().take(kept).chain([0])).for_each(|(slot, byte)| *slot = byte as c_char);
}

/// Writes text as `snprintf` does: cut to fit, with the full length in the optional `length`.
///
/// # Safety
/// As for [`array`].
pub(crate) unsafe fn write_text(
    text: &str,
    capacity: usize,
    buffer: *mut c_char,
    length: Option<&mut usize>,
) -> Result<()> {
    // SAFETY: the caller's buffer has `capacity` bytes.
    fill_text(unsafe { array_mut(buffer, capacity, "the text buffer") }?, text);
    if let Some(length) = length {
        *length = text.len();
    }
    Ok(())
}

/// A struct that starts with `size_t struct_size`, so that it can grow.
///
/// # Safety
/// It is `repr(C)`, and all zeros is a valid value: for options, the defaults.
pub(crate) unsafe trait Growable: Sized {}

unsafe fn struct_size<T: Growable>(pointer: *const T) -> Result<usize> {
    // SAFETY: every version of the struct starts with its size.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    let plausible = (size_of::<usize>()..=LARGEST_STRUCT).contains(&size) && size % 4 == 0;
    let name = || std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    ensure!(plausible, InvalidArgument, "struct_size is {size}; set it to sizeof({})", name());
    Ok(size)
}

/// Options from an older or newer header. Null, and fields that the caller lacks, read as zero.
///
/// # Safety
/// A pointer that is not null points at `struct_size` bytes.
pub(crate) unsafe fn options<T: Growable>(pointer: *const T) -> Result<T> {
    // SAFETY: zeros are valid by `Growable`, and no more is read than the caller says it has.
    unsafe {
        let mut options: T = std::mem::zeroed();
        if !pointer.is_null() {
            let given = std::slice::from_raw_parts(pointer.cast::<u8>(), struct_size(pointer)?);
            let (known, newer) = given.split_at(given.len().min(size_of::<T>()));
            ensure!(
                newer.iter().all(|&byte| byte == 0),
                Unsupported,
                "the options set a field that this version of the library does not have; upgrade it"
            );
            std::ptr::copy_nonoverlapping(
                known.as_ptr(),
                std::ptr::from_mut(&mut options).cast(),
                known.len(),
            );
        }
        Ok(options)
    }
}

/// Fills a query struct from an older or newer header. Fields that we lack become zero.
///
/// # Safety
/// As for [`options`].
pub(crate) unsafe fn answer<T: Growable>(out: *mut T, query: impl FnOnce() -> Result<T>) -> Result<()> {
    ensure!(!out.is_null(), InvalidArgument, "the output struct is null");
    // SAFETY: no more is written than the caller says it has.
    unsafe {
        let (size, value) = (struct_size(out)?, query()?);
        out.cast::<u8>().write_bytes(0, size);
        std::ptr::copy_nonoverlapping(
            std::ptr::from_ref(&value).cast::<u8>(),
            out.cast(),
            size.min(size_of::<T>()),
        );
        out.cast::<usize>().write_unaligned(size);
    }
    Ok(())
}

/// A callback's `user_data`, which the header tells callers may reach another thread.
#[derive(Clone, Copy)]
pub(crate) struct UserData(usize);

impl UserData {
    pub(crate) fn new(pointer: *mut std::ffi::c_void) -> Self {
        Self(pointer as usize)
    }

    pub(crate) fn get(self) -> *mut std::ffi::c_void {
        self.0 as *mut _
    }
}
