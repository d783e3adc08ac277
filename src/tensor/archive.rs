//! Tensors to and from safetensors files.

use std::cmp::Reverse;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError};

use super::checkpoint::{Checkpoint, LARGEST_HEADER, LENGTH_BYTES, ShardFile};
use super::replacement::Replacement;
use super::{Context, Tensor};
use crate::device::{Access, heap};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::shape::{self, Dims};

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

/// An open checkpoint.
pub struct Archive {
    path: PathBuf,
    files: Checkpoint,
}

pub struct ArchiveEntry {
    /// `None` for a type that only the format has.
    pub dtype: Option<DType>,
    pub stored_type: Dtype,
    pub shape: Dims,
    pub bytes: usize,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), files: Checkpoint::open(path)? })
    }

    /// Sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.files.tensors.iter().map(|(name, _)| name.as_str())
    }

    pub fn name(&self, index: usize) -> Result<&str> {
        let found = self.files.tensors.get(index).map(|(name, _)| name.as_str());
        found
            .ok_or_else(|| error!(InvalidArgument, "there is no tensor {index} among {}", self.names().len()))
    }

    pub fn metadata(&self, key: &str) -> Result<&str> {
        let in_shards =
            || self.files.shards.iter().find_map(|shard| shard.header.metadata().as_ref()?.get(key));
        let value = self.files.metadata.get(key).or_else(in_shards);
        value
            .map(String::as_str)
            .ok_or_else(|| error!(InvalidArgument, "{} has no metadata \"{key}\"", self.path.display()))
    }

    fn find(&self, name: &str) -> Result<(&ShardFile, &TensorInfo)> {
        const MAX_LISTED: usize = 12;
        let Checkpoint { shards, tensors, .. } = &self.files;
        let at = tensors.binary_search_by(|(own, _)| own.as_str().cmp(name)).map_err(|_| {
            let listed: Vec<_> = self.names().take(MAX_LISTED).collect();
            let more = if tensors.len() > MAX_LISTED { " and more" } else { "" };
            error!(
                InvalidArgument,
                "{} has no tensor \"{name}\"; it has {listed:?}{more}",
                self.path.display()
            )
        })?;
        let shard = &shards[tensors[at].1];
        Ok((shard, shard.header.info(name).expect("opening has checked it")))
    }

    pub fn entry(&self, name: &str) -> Result<ArchiveEntry> {
        let (shard, info) = self.find(name)?;
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_type(dtype) == info.dtype);
        let sizes: Vec<_> = info.shape.iter().map(|&size| i64::try_from(size).unwrap_or(i64::MAX)).collect();
        let shape = shape::checked(&sizes).map_err(|cause| {
            Error::from(cause).context(format_args!("\"{name}\" in {}", shard.path.display()))
        })?;
        Ok(ArchiveEntry {
            dtype,
            stored_type: info.dtype,
            shape,
            bytes: info.data_offsets.1 - info.data_offsets.0,
        })
    }

    /// Some of a tensor's bytes, from `offset` within it.
    pub fn read(&self, name: &str, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (shard, &TensorInfo { data_offsets: (start, end), .. }) = self.find(name)?;
        let (size, wanted) = (end - start, bytes.len());
        let fits = offset.checked_add(wanted).is_some_and(|end| end <= size);
        ensure!(fits, Shape, "\"{name}\" has {size} bytes, so {wanted} cannot be read from byte {offset}");
        let read = shard.file.read_exact_at(bytes, shard.data_start + (start + offset) as u64);
        read.map_err(|cause| Error::os(format_args!("read \"{name}\" from {}", shard.path.display()), cause))
    }

    pub fn load(&self, context: &Arc<Context>, name: &str) -> Result<Arc<Tensor>> {
        let ArchiveEntry { dtype, stored_type, shape, .. } = self.entry(name)?;
        let dtype = dtype.ok_or_else(|| {
            error!(
                Unsupported,
                "\"{name}\" in {} is of type {stored_type}, which gpurdma does not have; gpurdma_archive_read gives its bytes",
                self.path.display()
            )
        })?;
        let tensor = Tensor::empty(context, dtype, shape)?;
        tensor.set_name(Some(name));
        let span = tensor.dense_span(context, Access::Write)?;
        super::transfer::upload_with(context.stream(), &span, |offset, piece| {
            self.read(name, offset, piece)
        })?;
        Ok(tensor)
    }

    /// Overwrites tensors with those of their names, which have their types. Each comes with the shape in the file,
    /// and the element there at which it starts. All are read into host memory first, so that a bad file changes
    /// nothing.
    pub fn restore(&self, context: &Arc<Context>, tensors: &[(&str, &Tensor, (Dims, usize))]) -> Result<()> {
        let mut contents = Vec::new();
        for &(name, tensor, (expected, first)) in tensors {
            let ArchiveEntry { dtype, stored_type, shape, .. } = self.entry(name)?;
            ensure!(
                dtype == Some(tensor.dtype()) && shape == expected,
                Shape,
                "\"{name}\" in {} is {stored_type} {shape}, which does not match {tensor}",
                self.path.display()
            );
            let mut bytes = super::transfer::host_zeros(tensor.bytes(), tensor)?;
            self.read(name, first * tensor.dtype().size(), &mut bytes)?;
            contents.push(bytes);
        }
        // Unevaluated readers get their copies here, which may fail for lack of memory.
        tensors.iter().try_for_each(|(_, tensor, _)| tensor.begin(context, Access::Write).map(drop))?;
        tensors.iter().zip(contents).try_for_each(|((_, tensor, _), bytes)| tensor.write(context, &bytes))
    }

    /// Writes a new file beside `path` and then renames it, so that a failure leaves the old one whole.
    pub fn save(path: &Path, tensors: &[(&str, &Tensor)], metadata: &[(&str, &str)]) -> Result<()> {
        let texts =
            metadata.iter().flat_map(|&(key, value)| [key, value]).chain(tensors.iter().map(|own| own.0));
        // Escaped, a byte can become six, of which there are several copies.
        heap::check_room(texts.map(|text| 24 * text.len() + 1024).sum(), 1)?;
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
