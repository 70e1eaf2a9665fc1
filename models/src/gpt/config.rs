//! A Hugging Face GPT-2 folder: its configuration, tokenizer and weights.

use crate::text::{self, Vocabulary, file_error};
use gradtape_engine::nn::Module;
use gradtape_engine::{Result, load_tensors};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use tokenizers::Tokenizer;

const BODY: &str = "transformer.";

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    Gelu,
    Relu,
}

/// The keys and defaults of `config.json`.
#[derive(Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: i64,
    pub n_positions: i64,
    pub n_embd: i64,
    pub n_layer: i64,
    pub n_head: i64,
    pub n_inner: Option<i64>,
    pub activation_function: Activation,
    pub layer_norm_epsilon: f64,
    pub embd_pdrop: f64,
    pub attn_pdrop: f64,
    pub resid_pdrop: f64,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: Activation::GeluNew,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
        }
    }
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&text::read(path)?).map_err(|cause| file_error(path, cause))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Config> {
        if !folder.is_dir() {
            return Err(file_error(folder, "--weights takes a folder with config.json and model.safetensors"));
        }
        let path = folder.join("config.json");
        let given = read_json(&path)?;
        let needed = [
            ("model_type", json!("gpt2")),
            ("tie_word_embeddings", json!(true)),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
        ];
        if let Some((key, value)) = needed.iter().find(|(key, value)| given.get(key).is_some_and(|own| own != value)) {
            return Err(file_error(&path, format!("{key} is {}, and only {value} is supported", given[key])));
        }
        let config = Config::deserialize(given).map_err(|cause| file_error(&path, cause))?;
        config.check().map_err(|cause| file_error(&path, cause)).map(|()| config)
    }

    pub fn check(&self) -> Result<(), String> {
        for size in [self.vocab_size, self.n_positions, self.n_embd, self.n_layer, self.n_head] {
            crate::settings::size(&size.to_string()).map_err(|cause| format!("a size is {size}: {cause}"))?;
        }
        match self.n_embd % self.n_head {
            0 => Ok(()),
            _ => Err(format!("a width of {} does not divide into {} heads", self.n_embd, self.n_head)),
        }
    }
}

/// Older folders have the two halves of the tokenizer in files of their own.
fn tokenizer_from_parts(folder: &Path) -> Result<Value> {
    let merges = text::read(&folder.join("merges.txt"))?;
    let merges: Vec<&str> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let model = json!({"type": "BPE", "vocab": read_json(&folder.join("vocab.json"))?, "merges": merges});
    Ok(json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes, "model": model}))
}

pub fn read_vocabulary(folder: &Path) -> Result<Vocabulary> {
    let path = folder.join("tokenizer.json");
    let is_in_parts = !path.exists() && folder.join("vocab.json").exists();
    let definition = if is_in_parts { tokenizer_from_parts(folder)?.to_string() } else { text::read(&path)? };
    let refuse = |cause| file_error(if is_in_parts { folder } else { &path }, cause);
    let mut tokenizer: Tokenizer = definition.parse().map_err(refuse)?;
    // A tokenizer that was saved after training may still cut or pad every text.
    tokenizer.with_padding(None).with_truncation(None).map_err(refuse)?;
    Ok(Vocabulary::Learned(Box::new(tokenizer)))
}

/// From `model.safetensors` or its shards, whose names may lack the prefix of the model's body.
pub fn load_weights(module: &Module, folder: &Path) -> Result<()> {
    let is_weights = |name: &str| name.starts_with("model") && name.ends_with(".safetensors");
    let mut weights = BTreeMap::new();
    for entry in folder.read_dir().map_err(|cause| file_error(folder, cause))?.flatten() {
        if entry.file_name().to_str().is_some_and(is_weights) {
            let tensors = load_tensors(entry.path(), module.device())?.into_iter();
            weights.extend(tensors.map(|(name, tensor)| (format!("{BODY}{}", name.trim_start_matches(BODY)), tensor)));
        }
    }
    if weights.is_empty() {
        return Err(file_error(folder, "there is no model.safetensors; save_pretrained writes one"));
    }
    module.assign(weights).map(drop).map_err(|cause| file_error(folder, cause))
}
