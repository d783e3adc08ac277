//! safetensors files.

use std::cmp::Reverse;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError};

use super::replacement::Replacement;
use super::{Context, Tensor};
use crate::device::Access;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::shape::{self, Dims};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
    }
}

/// An open file. Tensors are read on demand and not mapped, so a file that shrinks is an error and no fault.
pub struct Archive {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
    /// Sorted.
    pub names: Vec<String>,
}

pub struct Entry {
    pub dtype: DType,
    pub shape: Dims,
    pub bytes: usize,
    start: u64,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let unreadable = |cause| Error::os(format_args!("read {shown}"), cause);
        // Asked before opening, which would wait for ever on a pipe.
        let facts = path.metadata().map_err(unreadable)?;
        ensure!(facts.is_file(), Io, "cannot read {shown}: it is not a regular file");
        let (file, size) = (File::open(path).map_err(unreadable)?, facts.len());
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
        let mut text = super::transfer::host_zeros(length as usize, format_args!("the header of {shown}"))?;
        file.read_exact_at(&mut text, LENGTH_BYTES).map_err(unreadable)?;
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
        let mut names = header.offset_keys();
        names.sort_unstable();
        Ok(Self { path: path.to_owned(), file, header, data_start, names })
    }

    pub fn metadata(&self, key: &str) -> Result<&str> {
        let value = self.header.metadata().as_ref().and_then(|all| all.get(key));
        value
            .map(String::as_str)
            .ok_or_else(|| error!(InvalidArgument, "{} has no metadata \"{key}\"", self.path.display()))
    }

    pub fn entry(&self, name: &str) -> Result<Entry> {
        const MOST_LISTED: usize = 12;
        let shown = self.path.display();
        let info = self.header.info(name).ok_or_else(|| {
            let more = if self.names.len() > MOST_LISTED { " and more" } else { "" };
            error!(
                InvalidArgument,
                "{shown} has no tensor \"{name}\"; it has {:?}{more}",
                &self.names[..self.names.len().min(MOST_LISTED)]
            )
        })?;
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_type(dtype) == info.dtype);
        let dtype = dtype.ok_or_else(|| {
            error!(
                Unsupported,
                "\"{name}\" in {shown} is of type {}, which gpurdma does not have", info.dtype
            )
        })?;
        let sizes: Vec<_> = info.shape.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect();
        let shape = shape::checked(&sizes)
            .map_err(|cause| Error::from(cause).context(format_args!("\"{name}\" in {shown}")))?;
        let (start, end) = info.data_offsets;
        Ok(Entry { dtype, shape, bytes: end - start, start: self.data_start + start as u64 })
    }

    /// Some of a tensor's bytes, from `offset` within it.
    pub fn read(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let entry = self.entry(name)?;
        let fits = offset.checked_add(bytes.len()).is_some_and(|end| end <= entry.bytes);
        ensure!(
            fits,
            Shape,
            "\"{name}\" has {} bytes, so {} cannot be read from byte {offset}",
            entry.bytes,
            bytes.len()
        );
        let read = self.file.read_exact_at(bytes, entry.start + offset as u64);
        read.map_err(|cause| Error::os(format_args!("read \"{name}\" from {}", self.path.display()), cause))
    }

    pub fn load(&self, context: &Arc<Context>, name: &str) -> Result<Arc<Tensor>> {
        let Entry { dtype, shape, .. } = self.entry(name)?;
        let tensor = Tensor::empty(context, dtype, shape)?;
        tensor.set_name(Some(name));
        let span = tensor.dense_span(context, Access::Write)?;
        super::transfer::upload_with(context.stream(), &span, |offset, piece| {
            self.read(name, offset, piece)
        })?;
        Ok(tensor)
    }

    /// Writes a new file beside `path` and then renames it, so that a failure leaves the old one whole.
    pub fn save(path: &Path, tensors: &[(&str, &Tensor)], metadata: &[(&str, &str)]) -> Result<()> {
        let mut names = std::collections::HashSet::from(["__metadata__"]);
        if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
            return Err(error!(
                InvalidArgument,
                "the name \"{name}\" is given twice, or is reserved by the format"
            ));
        }
        // The widest types first, so that each tensor is aligned.
        let mut tensors = tensors.to_vec();
        tensors.sort_by_key(|&(name, tensor)| (Reverse(tensor.dtype().size()), name));
        let header = encode_header(&tensors, metadata)
            .map_err(|cause| error!(Format, "cannot encode {}: {cause}", path.display()))?;
        let size = tensors.iter().fold(header.len(), |size, (_, tensor)| size.saturating_add(tensor.bytes()));
        let unwritable = |cause| Error::os(format_args!("write {}", path.display()), cause);
        let mut file = Replacement::begin(path, size as u64).map_err(unwritable)?;
        file.append(&header).map_err(unwritable)?;
        for (_, tensor) in tensors {
            file.append(&tensor.to_vec(tensor.context(), tensor.dtype())?).map_err(unwritable)?;
        }
        file.finish().map_err(unwritable)
    }
}

/// With its length before it. Its keys are sorted, so that equal contents give equal files.
fn encode_header(
    tensors: &[(&str, &Tensor)],
    metadata: &[(&str, &str)],
) -> std::result::Result<Vec<u8>, SafeTensorError> {
    let mut end = 0_usize;
    let describe = |&(name, tensor): &(&str, &Tensor)| {
        let (start, shape) = (end, tensor.shape().iter().map(|&size| size as usize).collect());
        end = end.saturating_add(tensor.bytes());
        (
            name.to_owned(),
            TensorInfo { dtype: stored_type(tensor.dtype()), shape, data_offsets: (start, end) },
        )
    };
    let metadata = (!metadata.is_empty())
        .then(|| metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect());
    let header = Metadata::new(metadata, tensors.iter().map(describe).collect())?;
    let mut text = serde_json::to_value(header)?.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(LENGTH_BYTES as usize), b' ');
    if text.len() as u64 > LARGEST_HEADER {
        return Err(SafeTensorError::HeaderTooLarge);
    }
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
