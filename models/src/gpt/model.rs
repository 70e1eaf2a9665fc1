//! GPT-2, with the parameter names of Hugging Face's.

use super::config::{Activation, Config};
use gradtape_engine::nn::{Dropout, Embedding, LayerNorm, Mask, Module, attend};
use gradtape_engine::{DType, Gelu, Result, Tensor, no_grad};

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("model.rs"));

const INITIAL_DEVIATION: f64 = 0.02;

/// A linear layer whose weight has shape `[inputs, outputs]`.
struct Projection {
    module: Module,
    weight: Tensor,
    bias: Tensor,
}

impl Projection {
    fn new(module: Module, inputs: i64, outputs: i64) -> Result<Projection> {
        let drawn = Tensor::randn(&[inputs, outputs], DType::F32, module.device())?;
        let weight = module.parameter("weight", &drawn.mul(INITIAL_DEVIATION)?)?;
        let bias = module.parameter("bias", &Tensor::zeros(&[outputs], DType::F32, module.device())?)?;
        Ok(Projection { module, weight, bias })
    }

    #[track_caller]
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        x.affine(&self.weight, Some(&self.bias))
    }
}

struct Attention {
    module: Module,
    to_heads: Projection,
    from_heads: Projection,
    heads: i64,
    dropout: f64,
}

impl Attention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let [batch, length, _] = x.dims()?;
        let by_head = |part: Tensor| part.view(&[batch, length, self.heads, -1])?.transpose(1, 2);
        let [query, key, value] = self.to_heads.forward(x)?.chunk(2)?.map(by_head);
        let dropout = if self.module.is_training() { self.dropout } else { 0.0 };
        let mixed = attend(&query?, &key?, &value?, Mask::Causal, dropout)?;
        self.from_heads.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)
    }
}

struct Mlp {
    module: Module,
    up: Projection,
    down: Projection,
    activation: Activation,
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let wide = self.up.forward(x)?;
        self.down.forward(&match self.activation {
            Activation::GeluNew => wide.gelu(Gelu::Tanh)?,
            Activation::Gelu => wide.gelu(Gelu::Exact)?,
            Activation::Relu => wide.relu()?,
        })
    }
}

struct Block {
    module: Module,
    norms: [LayerNorm; 2],
    attention: Attention,
    mlp: Mlp,
    dropout: Dropout,
}

impl Block {
    fn new(module: Module, config: &Config) -> Result<Block> {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let norm = |name| LayerNorm::new(module.child(name), width).map(|norm| norm.eps(config.layer_norm_epsilon));
        let (first_norm, part) = (norm("ln_1")?, module.child("attn"));
        let attention = Attention {
            to_heads: Projection::new(part.child("c_attn"), width, 3 * width)?,
            from_heads: Projection::new(part.child("c_proj"), width, width)?,
            module: part,
            heads: config.n_head,
            dropout: config.attn_pdrop,
        };
        let (norms, part) = ([first_norm, norm("ln_2")?], module.child("mlp"));
        let mlp = Mlp {
            up: Projection::new(part.child("c_fc"), width, inner)?,
            down: Projection::new(part.child("c_proj"), inner, width)?,
            module: part,
            activation: config.activation_function,
        };
        Ok(Block { dropout: Dropout::new(module.child("dropout"), config.resid_pdrop), module, norms, attention, mlp })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let x = x.add(self.dropout.forward(&self.attention.forward(&self.norms[0].forward(x)?)?)?)?;
        x.add(self.dropout.forward(&self.mlp.forward(&self.norms[1].forward(&x)?)?)?)
    }
}

pub struct Gpt {
    pub module: Module,
    tokens: Embedding,
    positions: Embedding,
    dropout: Dropout,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

impl Gpt {
    pub fn new(module: Module, config: &Config) -> Result<Gpt> {
        let body = module.child("transformer");
        let table = |name, count| {
            let table = Embedding::new(body.child(name), count, config.n_embd)?;
            no_grad(|| table.weight().mul_(INITIAL_DEVIATION)).map(|()| table)
        };
        let block = |number| Block::new(body.child("h").child(number), config);
        Ok(Gpt {
            tokens: table("wte", config.vocab_size)?,
            positions: table("wpe", config.n_positions)?,
            dropout: Dropout::new(body.child("drop"), config.embd_pdrop),
            blocks: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::new(body.child("ln_f"), config.n_embd)?.eps(config.layer_norm_epsilon),
            module,
        })
    }

    /// From `[batch, length]` to logits of shape `[batch * length, vocabulary]`.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        self.logits(tokens)
    }

    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let positions = self.positions.forward(&Tensor::arange(0, tokens.size(1)?, DType::I64, tokens.device())?)?;
        let embedded = self.dropout.forward(&self.tokens.forward(tokens)?.add(positions)?)?;
        let hidden = self.blocks.iter().try_fold(embedded, |hidden, block| block.forward(&hidden))?;
        self.norm.forward(&hidden)?.flatten(0, 1)?.linear(self.tokens.weight(), None)
    }
}
