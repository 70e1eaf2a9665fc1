//! Weights in files, and files that are not what they should be.

use crate::assert_fails;
use gradtape_engine::nn::{Linear, Module};
use gradtape_engine::{DType, Device, ErrorKind::*, Result, Tensor, load_tensors, save_tensors};
use std::collections::BTreeMap;
use std::fs;

fn load(bytes: &[u8]) -> Result<BTreeMap<String, Tensor>> {
    let folder = tempfile::tempdir().expect("a folder");
    let path = folder.path().join("weights.bin");
    fs::write(&path, bytes).expect("a file");
    load_tensors(path, &Device::cpu())
}

fn file_of(entry: &str) -> Vec<u8> {
    let header = format!(r#"{{"w":{{{entry}}}}}"#);
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat()
}

const SOUND: &str = r#""dtype":"F32","shape":[2],"data_offsets":[0,8]"#;

#[test]
fn a_model_takes_all_of_a_file_or_nothing() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().expect("a folder"), Device::cpu());
    let path = folder.path().join("model.safetensors");
    let [first, second, wider] = [(); 3].map(|()| Module::root(&device));
    let saved = Linear::new(first.child("a"), 2, 3)?;
    Linear::without_bias(first.child("b"), 2, 3)?;
    first.save(&path)?;

    let loaded = Linear::new(second.child("a"), 2, 3)?;
    assert_eq!(second.load(&path)?, ["b.weight"]);
    assert_eq!(loaded.weight().to_vec::<f32>()?, saved.weight().to_vec::<f32>()?);
    Linear::new(second.child("c"), 2, 3)?;
    assert_fails(second.load(&path), Invalid, &["model.safetensors", "c.weight"]);

    let untouched = Linear::new(wider.child("a"), 2, 3)?;
    Linear::without_bias(wider.child("b"), 2, 4)?;
    assert_fails(wider.load(&path), Invalid, &["b.weight", "f32[3, 2]", "f32[4, 2]"]);
    assert_ne!(untouched.weight().to_vec::<f32>()?, saved.weight().to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_view_is_saved_as_its_values_and_a_failed_save_changes_nothing() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().expect("a folder"), Device::cpu());
    let path = folder.path().join("x.safetensors");
    let named = ("x".to_owned(), Tensor::arange(0, 4, DType::I16, &device)?.view(&[2, 2])?.t()?);
    save_tensors(std::slice::from_ref(&named), &path)?;
    assert_fails(save_tensors(&[named.clone(), named.clone()], &path), Invalid, &["two tensors are named x"]);
    assert_fails(save_tensors(&[("__metadata__".to_owned(), named.1.clone())], &path), Invalid, &["__metadata__"]);
    assert_fails(save_tensors(&[named], folder.path().join("absent/x")), File, &["absent"]);
    assert_eq!(load_tensors(&path, &device)?["x"].to_vec::<i16>()?, [0, 2, 1, 3]);
    assert_eq!(fs::read_dir(folder.path()).expect("a folder").count(), 1);
    Ok(())
}

#[test]
fn a_foreign_file_is_named_for_what_it_is() {
    assert_fails(load(b"PK\x03\x04 and so on"), File, &["weights.bin", "PyTorch pickle"]);
    assert_fails(load(b"version https://git-lfs"), File, &["Git LFS"]);
    assert_fails(load(b""), File, &["no safetensors file"]);
    assert_fails(load(&file_of(r#""dtype":"U32","shape":[2],"data_offsets":[0,8]"#)), File, &["w is U32"]);
    assert_fails(load_tensors("absent.safetensors", &Device::cpu()), File, &["absent.safetensors"]);
}

#[test]
fn a_damaged_file_is_an_error() -> Result<()> {
    let sound = file_of(SOUND);
    assert_eq!(load(&sound)?["w"].shape(), [2]);
    for length in 0..sound.len() {
        assert_fails(load(&sound[..length]), File, &["weights.bin"]);
    }
    for (part, damaged) in [
        ("[2]", "[3]"),
        ("[2]", "[-2]"),
        ("[2]", "[4294967296,4294967296]"),
        ("[0,8]", "[8,0]"),
        ("[0,8]", "[0,18446744073709551615]"),
        (r#"[2],"data_offsets":[0,8]"#, r#"[0,18446744073709551615],"data_offsets":[0,0]"#),
        ("F32", "F33"),
    ] {
        assert_fails(load(&file_of(&SOUND.replace(part, damaged))), File, &["weights.bin"]);
    }
    Ok(())
}
