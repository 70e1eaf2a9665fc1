//! Training a GPT: a small one on bytes, or a pretrained one with its own tokenizer.

mod config;
pub(crate) mod model;

use crate::settings::{chance, rate, size};
use crate::text::{Corpus, Vocabulary};
use crate::{Recipe, Training};
use clap::Args;
use config::Config;
use gradtape_engine::nn::Module;
use gradtape_engine::optim::{AdaHessian, Adam, GradScaler, Optimizer};
use gradtape_engine::{Backward, DType, Device, Error, ErrorKind, Reduction, Result, autocast};
use model::Gpt;
use std::path::PathBuf;

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("mod.rs"));

const FIRST_LOSS_SCALE: f64 = 65536.0;
const DTYPES: &[DType] = &[DType::F64, DType::F32, DType::F16, DType::BF16];

#[derive(Args)]
#[group(id = "gpt")]
pub struct Options {
    /// A text to learn [default: generated sentences]
    #[arg(long, value_name = "FILE", value_parser = gradtape_engine::raw::typed_path())]
    data: Option<PathBuf>,
    /// Start from a Hugging Face GPT-2 folder, and use its tokenizer
    #[arg(long, value_name = "DIR", value_parser = gradtape_engine::raw::typed_path(), conflicts_with_all = ["width", "layers", "heads", "context"])]
    weights: Option<PathBuf>,
    /// What to compute in. f16 and bf16 use autocast, and f16 a gradient scaler
    #[arg(long, value_parser = gradtape_engine::raw::typed_dtype(DTYPES), ignore_case = true, default_value = "f32")]
    dtype: DType,
    /// Differentiate the gradients, and train with AdaHessian in place of AdamW
    #[arg(long)]
    create_graph: bool,
    /// Sequences in a batch [default: 8, or 4 with --weights]
    #[arg(long, value_name = "N", value_parser = size)]
    batch: Option<i64>,
    /// Tokens in a sequence [default: 64, or 128 with --weights]
    #[arg(long, value_name = "N", value_parser = size)]
    length: Option<i64>,
    /// The learning rate [default: 0.003, or 0.0001 with --weights; 10 times that with --create-graph]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    lr: Option<f64>,
    /// The chance of dropping an activation [default: 0, or the folder's own with --weights]
    #[arg(long, value_name = "CHANCE", value_parser = chance)]
    dropout: Option<f64>,
    /// The size of each token's vector
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 64)]
    width: i64,
    /// Blocks of attention and feed-forward layers
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 2)]
    layers: i64,
    /// Attention heads
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 4)]
    heads: i64,
    /// Positions that the model has vectors for [default: the length]
    #[arg(long, value_name = "N", value_parser = size)]
    context: Option<i64>,
}

struct Run {
    model: Gpt,
    corpus: Corpus,
    optimizer: Box<dyn Optimizer>,
    scaler: Option<GradScaler>,
    dtype: DType,
    create_graph: bool,
    batch: i64,
    length: i64,
}

impl Options {
    fn config(&self, length: i64) -> Result<Config> {
        let Some(folder) = &self.weights else {
            let (n_embd, n_layer, n_head, n_positions) =
                (self.width, self.layers, self.heads, self.context.unwrap_or(length));
            let config =
                Config { vocab_size: Vocabulary::BYTES, n_positions, n_embd, n_layer, n_head, ..Config::default() };
            return config.check().map(|()| config).map_err(|cause| Error::new(ErrorKind::Invalid, cause));
        };
        Config::read(folder)
    }
}

impl Recipe for Options {
    fn usual_steps(&self) -> u64 {
        if self.weights.is_some() { 20 } else { 300 }
    }

    fn start(&self, device: &Device) -> Result<Box<dyn Training>> {
        let (batch, length, rate) = if self.weights.is_some() { (4, 128, 1e-4) } else { (8, 64, 3e-3) };
        let (batch, length) = (self.batch.unwrap_or(batch), self.length.unwrap_or(length));
        let mut config = self.config(length)?;
        if let Some(chance) = self.dropout.or(self.weights.is_none().then_some(0.0)) {
            (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop) = (chance, chance, chance);
        }
        let vocabulary = self.weights.as_deref().map_or(Ok(Vocabulary::Bytes), config::read_vocabulary)?;
        let corpus = Corpus::new(self.data.as_deref(), vocabulary, device)?;
        let (stored, dtype) = (if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }, self.dtype);
        let model = Gpt::new(Module::root(device).with_dtype(stored), &config)?;
        if let Some(folder) = &self.weights {
            config::load_weights(&model.module, folder)?;
            device.release_cache();
        }
        let optimizer: Box<dyn Optimizer> = match self.create_graph {
            true => Box::new(AdaHessian::new(model.module.parameters(), self.lr.unwrap_or(10.0 * rate))),
            false => Box::new(Adam::adamw(model.module.parameters(), self.lr.unwrap_or(rate))),
        };
        let scaler = (dtype == DType::F16).then(|| GradScaler::new(device, FIRST_LOSS_SCALE)).transpose()?;
        Ok(Box::new(Run { model, corpus, optimizer, scaler, dtype, create_graph: self.create_graph, batch, length }))
    }
}

impl Training for Run {
    fn module(&self) -> &Module {
        &self.model.module
    }

    fn step(&mut self, number: u64) -> Result<f64> {
        self.optimizer.zero_grad();
        let [tokens, next] = self.corpus.batch(number, self.batch, self.length)?;
        let loss =
            autocast(self.dtype, || self.model.forward(&tokens)?.cross_entropy(&next.flatten(0, 1)?, Reduction::Mean))?;
        let backward = Backward::new(&self.scaler.as_ref().map_or(Ok(loss.clone()), |scaler| scaler.scale(&loss))?);
        // The scaler checks only these gradients. AdaHessian's second pass is scaled too, and in f16 it overflows.
        if self.create_graph { backward.create_graph() } else { backward }.accumulate()?;
        match &mut self.scaler {
            Some(scaler) => scaler.step(&mut *self.optimizer).and_then(|_| scaler.update())?,
            None => self.optimizer.step()?,
        }
        loss.item()
    }

    fn show(&self) -> Result<String> {
        self.corpus.sample(self.length, |tokens| self.model.forward(tokens))
    }
}
