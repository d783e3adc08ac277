//! The files of a checkpoint: a safetensors file, or an index and the shards that it names.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::Metadata;
use serde_json::Value;

use super::transfer::host_zeros;
use crate::device::heap;
use crate::error::{Error, Result, ensure, error};

/// The format's own limit.
pub const LARGEST_HEADER: u64 = 100_000_000;
pub const LENGTH_BYTES: u64 = 8;

/// The file and its size.
fn open_regular(path: &Path) -> Result<(File, u64)> {
    let unreadable = |cause| Error::os(format_args!("read {}", path.display()), cause);
    // Asked before opening, which would wait for ever on a pipe.
    let facts = path.metadata().map_err(unreadable)?;
    ensure!(facts.is_file(), Io, "cannot read {}: it is not a regular file", path.display());
    Ok((File::open(path).map_err(unreadable)?, facts.len()))
}

/// A safetensors file. Tensors are read on demand and not mapped, so a file that shrinks is an error and no fault.
pub struct ShardFile {
    pub path: PathBuf,
    pub file: File,
    pub header: Metadata,
    pub data_start: u64,
}

/// A short key or a number in JSON takes far more memory than its text.
fn check_room_to_parse(path: &Path, text: &[u8]) -> Result<()> {
    let values = text.iter().filter(|byte| b",:[{".contains(byte)).count();
    heap::check_room(4 * text.len() + 256 * values, 1).map_err(|cause| cause.context(path.display()))
}

impl ShardFile {
    fn open(path: &Path) -> Result<Self> {
        let (shown, (file, size)) = (path.display(), open_regular(path)?);
        let unreadable = |cause| Error::os(format_args!("read {shown}"), cause);
        let mut start = [0; LENGTH_BYTES as usize + 1];
        ensure!(
            size >= start.len() as u64,
            Format,
            "{shown} is cut off or is not a safetensors file: it has only {size} bytes"
        );
        file.read_exact_at(&mut start, 0).map_err(unreadable)?;
        let [length @ .., opening] = start;
        let length = u64::from_le_bytes(length);
        let plausible = length <= LARGEST_HEADER && (opening == b'{' || opening.is_ascii_whitespace());
        ensure!(
            plausible,
            Format,
            "{shown} is not a safetensors file: it starts with \"{}\"",
            start.escape_ascii()
        );
        let data_start = LENGTH_BYTES + length;
        ensure!(
            data_start <= size,
            Format,
            "{shown} is cut off: its header needs {data_start} bytes, and it has {size}"
        );
        let mut text = host_zeros(length as usize, format_args!("the header of {shown}"))?;
        file.read_exact_at(&mut text, LENGTH_BYTES).map_err(unreadable)?;
        check_room_to_parse(path, &text)?;
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|cause| error!(Format, "{shown} has a malformed safetensors header: {cause}"))?;
        let needed = data_start.saturating_add(header.data_len() as u64);
        ensure!(
            needed <= size,
            Format,
            "{shown} is cut off: its tensors need {needed} bytes, and it has {size}"
        );
        ensure!(
            needed == size,
            Format,
            "{shown} is malformed: {} bytes follow its last tensor",
            size - needed
        );
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }
}

#[derive(serde::Deserialize)]
#[serde(expecting = "an object with a weight_map")]
struct Index {
    metadata: Option<BTreeMap<String, Value>>,
    /// Each tensor's file.
    weight_map: BTreeMap<String, PathBuf>,
}

impl Index {
    fn read(path: &Path) -> Result<Self> {
        let (shown, (file, size)) = (path.display(), open_regular(path)?);
        ensure!(size <= LARGEST_HEADER, Format, "{shown} is not an index of shards: it has {size} bytes");
        let mut bytes = host_zeros(size as usize, &shown)?;
        file.read_exact_at(&mut bytes, 0).map_err(|cause| Error::os(format_args!("read {shown}"), cause))?;
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        let text =
            text.ok_or_else(|| error!(Format, "{shown} is not an index of shards: it is not text in UTF-8"))?;
        check_room_to_parse(path, &bytes)?;
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| error!(Format, "{shown} is not an index of shards: {cause}"))
    }
}

#[derive(Default)]
pub struct Checkpoint {
    pub shards: Vec<ShardFile>,
    /// Each name with the number of its shard, sorted.
    pub tensors: Vec<(String, usize)>,
    /// The index's own.
    pub metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        let is_index = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let shard = match ShardFile::open(path) {
            Err(_) if is_index => return Self::from_index(path),
            opened => opened?,
        };
        let mut tensors: Vec<_> = shard.header.offset_keys().into_iter().map(|name| (name, 0)).collect();
        tensors.sort_unstable();
        Ok(Self { shards: vec![shard], tensors, ..Self::default() })
    }

    fn from_index(path: &Path) -> Result<Self> {
        let (shown, Index { metadata, weight_map }) = (path.display(), Index::read(path)?);
        let as_text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let metadata = metadata.into_iter().flatten().map(|(key, value)| (key, as_text(value))).collect();
        let (mut whole, mut numbers) = (Self { metadata, ..Self::default() }, BTreeMap::new());
        for (name, file) in weight_map {
            let number = *numbers.entry(file.clone()).or_insert(whole.shards.len());
            if number == whole.shards.len() {
                let stays =
                    file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
                ensure!(
                    stays,
                    Format,
                    "{shown} names the shard {}, which is outside its folder",
                    file.display()
                );
                // Beside the index as it was named: in a download cache, both are links into another folder.
                let shard = ShardFile::open(&path.with_file_name(&file));
                whole.shards.push(shard.map_err(|cause| cause.context(format_args!("a shard of {shown}")))?);
            }
            let is_there = whole.shards[number].header.info(&name).is_some();
            ensure!(
                is_there,
                Format,
                "{shown} says that \"{name}\" is in {}, which has no such tensor",
                file.display()
            );
            whole.tensors.push((name, number));
        }
        Ok(whole)
    }
}
