//! Tensors in safetensors files.

use crate::error::{ensure, error};
use crate::output::{Output, STAMP};
use crate::{DType, Device, Result, Tensor, shape};
use gradtape_kernels::Layout;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 10] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

fn failed(cause: impl std::fmt::Display) -> crate::Error {
    error!(File: "{cause}")
}

/// Says what a file is, for the kinds that people often have in its place.
fn not_safetensors(start: &[u8]) -> crate::Error {
    let what = match start {
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => "a PyTorch pickle; convert it with safetensors.torch.save_file",
        _ if start.starts_with(b"version ") => "a Git LFS pointer; fetch the file with git lfs pull",
        _ => "no safetensors file",
    };
    error!(File: "this is {what}")
}

fn read_header(file: &mut File) -> Result<(Metadata, u64)> {
    let (size, mut start) = (file.metadata().map_err(failed)?.len(), Vec::new());
    file.take(9).read_to_end(&mut start).map_err(failed)?;
    let length = match start.split_first_chunk() {
        Some((&length, b"{")) => {
            Some(u64::from_le_bytes(length)).filter(|length| (1..=LONGEST_HEADER).contains(length))
        }
        _ => None,
    };
    let (length, mut header) = (length.ok_or_else(|| not_safetensors(&start))?, vec![b'{']);
    ensure!(8 + length <= size, File: "the file is cut short, within its header");
    file.take(length - 1).read_to_end(&mut header).map_err(failed)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|cause| error!(File: "its header is damaged: {cause}"))?;
    let needed = (metadata.data_len() as u64).saturating_add(8 + length);
    ensure!(needed <= size, File: "the file is cut short: it has {size} of {needed} bytes");
    Ok((metadata, 8 + length))
}

/// One tensor at a time, so that the file is never in memory twice.
fn read(path: &Path, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let mut file = File::open(path).map_err(failed)?;
    let ((metadata, start), mut tensors) = (read_header(&mut file)?, BTreeMap::new());
    for (name, info) in metadata.tensors().into_iter().collect::<BTreeMap<_, _>>() {
        let dtype = DTYPES.iter().find(|(_, stored)| *stored == info.dtype).map(|(dtype, _)| *dtype);
        let dtype =
            dtype.ok_or_else(|| error!(File: "{name} is {}, which the engine does not compute with", info.dtype))?;
        let ((from, to), mut bytes) = (info.data_offsets, Vec::new());
        bytes.try_reserve_exact(to - from).map_err(failed)?;
        file.seek(SeekFrom::Start(start + from as u64)).map_err(failed)?;
        (&file).take((to - from) as u64).read_to_end(&mut bytes).map_err(failed)?;
        let shape: Vec<i64> = info.shape.iter().map(|&size| size as i64).collect();
        let layout = shape::sizes(&shape).and_then(|sizes| shape::checked(Layout::contiguous(dtype, sizes)));
        ensure!(layout.is_ok(), File: "its header is damaged: {name} cannot have shape {:?}", info.shape);
        tensors.insert(name, Tensor::from_bytes(&bytes, &shape, dtype, device)?);
    }
    Ok(tensors)
}

/// Every tensor of a safetensors file, by name.
pub fn load_tensors(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    read(path.as_ref(), device).map_err(|error| error.within(path.as_ref().display()))
}

fn header(tensors: &[&(String, Tensor)]) -> Result<Vec<u8>> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, tensor) in tensors {
        ensure!(infos.iter().all(|(other, _)| other != name), "two tensors are named {name}");
        ensure!(name != "__metadata__", "the format keeps the name {name} for itself");
        let dtype = DTYPES.iter().find(|(own, _)| *own == tensor.dtype()).map_or(Dtype::U8, |(_, stored)| *stored);
        let data_offsets = (end, end + tensor.numel() as usize * tensor.dtype().size_bytes());
        infos.push((
            name.clone(),
            TensorInfo { dtype, shape: tensor.shape().iter().map(|&size| size as usize).collect(), data_offsets },
        ));
        end = data_offsets.1;
    }
    // Transformers refuses a file that does not name a format.
    let about = [("format", "pt"), ("gradtape", STAMP)].map(|(key, text)| (key.to_owned(), text.to_owned()));
    // By way of a JSON value, whose keys are sorted, so that the same weights give the same file.
    let header = serde_json::to_value(Metadata::new(Some(about.into()), infos).map_err(failed)?).map_err(failed)?;
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}

fn write(tensors: &[(String, Tensor)], file: &File) -> Result<()> {
    // The widest come first, so that each is aligned.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size_bytes()));
    let mut file = BufWriter::new(file);
    file.write_all(&header(&ordered)?).map_err(failed)?;
    for (_, tensor) in ordered {
        file.write_all(&tensor.to_bytes()?).map_err(failed)?;
    }
    file.flush().map_err(failed)
}

/// Writes a safetensors file. One that exists is replaced only when the new one is complete.
pub fn save_tensors(tensors: &[(String, Tensor)], path: impl AsRef<Path>) -> Result<()> {
    let output = Output::new(path.as_ref(), true).map_err(failed)?;
    let draft = output.draft().map_err(failed)?;
    write(tensors, draft.as_file()).map_err(|error| error.within(path.as_ref().display()))?;
    output.finish(draft).map_err(failed)
}
