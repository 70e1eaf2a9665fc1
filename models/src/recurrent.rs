//! A language model on an LSTM or a GRU.

use crate::settings::{chance, rate, size};
use crate::text::{Corpus, Vocabulary};
use crate::{Recipe, Training};
use clap::Args;
use gradtape_engine::nn::{Embedding, Gru, Linear, Lstm, Module};
use gradtape_engine::optim::{Adam, Optimizer, clip_grad_norm};
use gradtape_engine::{Device, Reduction, Result, Tensor};
use std::marker::PhantomData;
use std::path::PathBuf;

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("recurrent.rs"));

const GREATEST_GRADIENT_NORM: f64 = 1.0;

/// What the two kinds of layer have in common.
pub trait Layers: Sized + 'static {
    fn stack(module: Module, width: i64, layers: usize, dropout: f64) -> Result<Self>;
    fn outputs(&self, inputs: &Tensor) -> Result<Tensor>;
}

impl Layers for Lstm {
    fn stack(module: Module, width: i64, layers: usize, dropout: f64) -> Result<Lstm> {
        Ok(Lstm::new(module, width, width, layers)?.dropout(dropout))
    }

    fn outputs(&self, inputs: &Tensor) -> Result<Tensor> {
        Ok(self.forward(inputs, None)?.0)
    }
}

impl Layers for Gru {
    fn stack(module: Module, width: i64, layers: usize, dropout: f64) -> Result<Gru> {
        Ok(Gru::new(module, width, width, layers)?.dropout(dropout))
    }

    fn outputs(&self, inputs: &Tensor) -> Result<Tensor> {
        Ok(self.forward(inputs, None)?.0)
    }
}

pub struct LanguageModel<L> {
    pub module: Module,
    embedding: Embedding,
    layers: L,
    head: Linear,
}

impl<L: Layers> LanguageModel<L> {
    pub fn new(module: Module, vocabulary: i64, width: i64, layers: usize, dropout: f64) -> Result<Self> {
        Ok(LanguageModel {
            embedding: Embedding::new(module.child("embedding"), vocabulary, width)?,
            layers: L::stack(module.child("rnn"), width, layers, dropout)?,
            head: Linear::new(module.child("head"), width, vocabulary)?,
            module,
        })
    }

    /// From `[length, batch]` to logits of shape `[length * batch, vocabulary]`.
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let hidden = self.layers.outputs(&self.embedding.forward(tokens)?)?;
        self.head.forward(&hidden.flatten(0, 1)?)
    }
}

#[derive(Args)]
#[group(id = "recurrent")]
pub struct Options<L: Send + Sync + 'static> {
    /// A text to learn [default: generated sentences]
    #[arg(long, value_name = "FILE", value_parser = gradtape_engine::raw::typed_path())]
    data: Option<PathBuf>,
    /// Sequences in a batch
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 16)]
    batch: i64,
    /// Bytes in a sequence
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 32)]
    length: i64,
    /// The learning rate
    #[arg(long, value_name = "RATE", value_parser = rate, default_value_t = 0.02)]
    lr: f64,
    /// Between layers
    #[arg(long, value_name = "CHANCE", value_parser = chance, default_value_t = 0.1)]
    dropout: f64,
    /// The size of the hidden state
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 64)]
    width: i64,
    /// Recurrent layers
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 2)]
    layers: i64,
    #[arg(skip)]
    kind: PhantomData<L>,
}

struct Run<L> {
    model: LanguageModel<L>,
    corpus: Corpus,
    optimizer: Adam,
    batch: i64,
    length: i64,
}

impl<L: Layers + Send + Sync> Recipe for Options<L> {
    fn usual_steps(&self) -> u64 {
        300
    }

    fn start(&self, device: &Device) -> Result<Box<dyn Training>> {
        let corpus = Corpus::new(self.data.as_deref(), Vocabulary::Bytes, device)?;
        let model = LanguageModel::<L>::new(
            Module::root(device),
            Vocabulary::BYTES,
            self.width,
            self.layers as usize,
            self.dropout,
        )?;
        let optimizer = Adam::adamw(model.module.parameters(), self.lr);
        Ok(Box::new(Run { model, corpus, optimizer, batch: self.batch, length: self.length }))
    }
}

impl<L: Layers> Training for Run<L> {
    fn module(&self) -> &Module {
        &self.model.module
    }

    fn step(&mut self, number: u64) -> Result<f64> {
        self.optimizer.zero_grad();
        let [tokens, next] = self.corpus.batch(number, self.batch, self.length)?;
        let loss = self.model.forward(&tokens.t()?)?.cross_entropy(&next.t()?.flatten(0, 1)?, Reduction::Mean)?;
        loss.backward()?;
        clip_grad_norm(&self.model.module.parameters(), GREATEST_GRADIENT_NORM)?;
        self.optimizer.step()?;
        loss.item()
    }

    fn show(&self) -> Result<String> {
        self.corpus.sample(self.length, |tokens| self.model.forward(&tokens.t()?))
    }
}
